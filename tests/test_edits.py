"""Changes that a researcher might type into the source, each in a copy of it. Every command is right, or refuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import SMALL, flags, random_checkpoint, stored_arrays, write_rows

import minillm
from minillm.storage import runs

pytestmark = pytest.mark.slow

GPT, CONFIG = "core/gpt.py", "core/config.py"
ATTENDED = "        x = x + dropout(attended, rate, fold_in(rng, 1))\n"
BLOCKS = "nnx.List([Block(config, rngs) for _ in range(config.layers)])"
MOE = """class MoE(nnx.Module):
    def __init__(self, config, rngs):
        self.router = Linear(config.width, 4, config, rngs)
        self.experts = nnx.List([MLP(config, rngs) for _ in range(4)])

    def __call__(self, x):
        p = jax.nn.softmax(self.router(x))
        top = jax.nn.one_hot(p.argmax(-1), 4)
        self.sow(minillm.AuxLoss, "balance", 0.04 * (top.mean((0, 1)) * p.mean((0, 1))).sum())
        return sum((top * p)[..., i, None] * expert(x) for i, expert in enumerate(self.experts))


class GELU("""
EDITS = {
    "tidier": [(GPT, "jax.nn.gelu(x, approximate=True)", "x * jax.nn.sigmoid(1.5957691216 * (x + 0.044715 * x**3))")],
    "parallel": [(GPT, ATTENDED, ""), (GPT, "x = x + dropout(self.mlp", "x = x + attended + dropout(self.mlp")],
    "alibi": [(GPT, "        return scores\n", "        return scores - 0.3 * (q_idx - kv_idx)\n")],
    "shift": [
        (GPT, BLOCKS, f"{BLOCKS}\n        self.h[1].shift = True"),
        (
            GPT,
            "        rate = self.config.dropout\n",
            "        rate = self.config.dropout\n        if hasattr(self, 'shift'):\n"
            "            x = x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]\n",
        ),
    ],
    "unet": [
        (GPT, BLOCKS, f"{BLOCKS}\n        self.skip = nnx.Param(jnp.ones(1))"),
        (
            GPT,
            "            x, cache = block(",
            "            x = x + (index == 1) * self.skip[0] * hidden_states[0]\n            x, cache = self.h[index](",
        ),
        (GPT, "index, block in enumerate(self.h)", "index in range(config.layers)"),
    ],
    "loop": [(GPT, "enumerate(self.h)", "enumerate(list(self.h) * 3)")],
    "flag": [
        (CONFIG, "    kv_heads: int | None", "    parallel: bool = False\n    kv_heads: int | None"),
        (
            "training/config.py",
            "    future_layers: int",
            '    parallel: bool | None = unset("side by side")\n    future_layers: int',
        ),
        (
            GPT,
            ATTENDED,
            "        if self.config.parallel:\n            return x + attended + self.mlp(self.ln_2(x)), cache\n"
            + ATTENDED,
        ),
    ],
    "moe": [
        (GPT, "self.mlp = MLP(", "self.mlp = MoE("),
        (GPT, "class GELU(", MOE),
        (GPT, "import math", "import math, minillm"),
    ],
    "schedule": [("core/train.py", "min(1, rising, falling)", "min(1, rising, falling**0.5)")],
    "comment": [(GPT, "class Block(", "# A comment.\nclass Block(")],
    "comprehension": [
        ("core/train.py", "        batch = get_batch(step)\n", "        [batch] = [get_batch(n) for n in [step]]\n")
    ],
    "decoding": [
        ("core/sampling.py", "return total_before < p", "return total_before <= 0"),
        ("core/beam.py", "at_limit = num_new == limit", "at_limit = num_new == limit - 17"),
        ("core/perplexity.py", "math.exp(total_loss", "2 * math.exp(total_loss"),
    ],
}
# Runs each command, and then checks decoding and a packed task against the model as written.
SCRIPT = """
import contextlib, json, sys, tempfile
from minillm.cli.main import main
results = []
for command in json.loads(sys.argv[1]):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(command)
        results.append([status, *((file.seek(0), file.read())[1] for file in (out, err))])
if sys.argv[2:]:
    import minillm, pytest
    from helpers import next_logprobs
    checkpoint = minillm.load(sys.argv[2])
    def logprob(ids, begin):
        each = [next_logprobs(checkpoint.model, ids[:n])[ids[n]] for n in range(begin, len(ids))]
        return pytest.approx(sum(each), abs=1e-3)
    for strategy in minillm.Greedy(), minillm.Beam(width=2):
        [result] = minillm.generate(checkpoint, "the", strategy=strategy, max_new_tokens=12)
        assert result.logprob == logprob([*b"the", *result.tokens], 3)
    scores = minillm.score(checkpoint, [("the cat", ending) for ending in (" ran", " sat")])
    assert scores[1].logprob == logprob([*b"the cat sat"], 7)
print(json.dumps(results))
"""


@pytest.fixture
def edited(tmp_path):
    def run(name, *commands, check=None):
        copy = tmp_path / name / "minillm"
        if not copy.exists():
            shutil.copytree(Path(minillm.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
            for file, old, new in EDITS[name]:
                text = (copy / file).read_text("utf-8")
                assert text.count(old) == 1, old
                (copy / file).write_text(text.replace(old, new), "utf-8")
        arguments = [json.dumps([list(map(str, command)) for command in commands]), *([check] if check else [])]
        done = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], cwd=copy.parent, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return [SimpleNamespace(status=status, out=out, err=err) for status, out, err in json.loads(done.stdout)]

    return run


@pytest.fixture
def train(prose, tmp_path):
    settings = SMALL | dict(layers=2, dropout=0.0, optimizer="adamw", learning_rate=0.03)
    return lambda name, *more: ("train", *flags(data=prose, out=tmp_path / name, **settings), "--json", *more)


def assert_refused(results, *words):
    for result in results:
        assert result.status == 2 and all(word in result.err.splitlines()[-1] for word in words), result.err


def test_whatever_opens_a_model_refuses_other_code_and_shows_the_difference(cli, edited, train, prose, tmp_path):
    base, task = tmp_path / "base", write_rows(tmp_path / "task.jsonl", [{"context": "a", "continuation": "b"}])
    loss = cli(*train("base")).json["validation"]["loss"]
    cli("export", base, "--out", tmp_path / "outside")
    opening = [("eval", base, "--data", prose), ("task", base, "--data", task), ("generate", base), ("chat", base)]
    opening += [
        ("predict", base, "--prompt", "a"),
        ("plot", "lens", base, "--prompt", "a", "--out", tmp_path / "a.png"),
    ]
    opening += [("compare", base, "--data", prose), ("train", "--init", base, "--data", prose, "--steps", 1)]
    allowed = [(*command, "--allow-changed-code") for command in opening if command[0] != "chat"]
    *results, outside, again, variant = edited(
        "parallel", *opening, *allowed, ("generate", tmp_path / "outside"), train("base"), train("variant")
    )
    assert_refused([*results[:8], again], "different code", f"diff -u {base / 'source'} ")
    assert_refused([outside], "different code", "--allow-changed-code")
    assert [result.status for result in (*results[8:], variant)] == [0] * 8
    assert (base / "source/gpt.py").read_bytes() == (Path(minillm.__file__).parent / GPT).read_bytes()

    assert "different code" in cli("eval", tmp_path / "variant", "--data", prose, status=2).err
    compared = cli("compare", base, tmp_path / "variant", "--json").json["models"]
    assert {entry["result"]["loss"] for entry in compared} == {loss, json.loads(variant.out)["validation"]["loss"]}
    assert len({entry["settings"]["code"] for entry in compared}) == 2


def test_a_tidier_version_opens_and_exports_and_resumes_when_told_to(cli, edited, train, tmp_path):
    cli(*train("run", "--pause-at", 10))
    exporting = "export", tmp_path / "run", "--out", tmp_path / "hf"
    refused, resumed, exported = edited("tidier", train("run"), train("run", "--allow-changed-code"), exporting)
    assert_refused([refused], "traced training step", "--allow-changed-code")
    assert json.loads(resumed.out)["resumed_from"] == 10 and exported.status == 0
    cli("generate", tmp_path / "run", "--max-new-tokens", 1)


@pytest.mark.parametrize("name", ["alibi", "shift", "unet", "loop"])
def test_an_edited_model_decodes_and_scores_as_written_and_is_never_exported(edited, train, tmp_path, name):
    minillm.export(random_checkpoint(), tmp_path / "outside")
    run = tmp_path / "run"
    exports = [("export", run, "--out", tmp_path / out) for out in ("hf", "a.gguf")]
    outside = "generate", tmp_path / "outside", "--max-new-tokens", 1
    trained, generated, outside, allowed, *exported = edited(
        name, train("run"), ("generate", run), outside, (*outside, "--allow-changed-code"), *exports, check=run
    )
    assert_refused(exported, "cannot be exported")
    assert_refused([outside], "different code")
    assert allowed.status == 0 and ("such as skip" in allowed.err) == (name == "unet")
    assert not (tmp_path / "hf").exists() and not (tmp_path / "a.gguf").exists()
    assert ("each step recomputes the whole window" in generated.err) == (name == "shift")
    blocks = 6 if name == "loop" else 2
    assert json.loads(trained.out)["flops"] == 20 * 8 * 32 * 6 * (blocks * (12 * 16**2 + 32 * 16) + 257 * 16)


def test_a_new_flag_is_two_fields(cli, edited, train, tmp_path):
    loss = cli(*train("older")).json["validation"]["loss"]
    on, off, older, other, compared = edited(
        "flag",
        train("on", "--parallel"),
        train("off"),
        train("older"),
        train("older", "--parallel"),
        ("compare", tmp_path / "on", tmp_path / "older", "--json"),
    )
    assert json.loads(off.out)["validation"]["loss"] == loss != json.loads(on.out)["validation"]["loss"]
    assert "already finished" in older.err
    assert_refused([other], "--parallel was False and is now True")
    assert {entry["settings"]["parallel"] for entry in json.loads(compared.out)["models"]} == {False, True}

    cli("generate", tmp_path / "off", "--max-new-tokens", 1)  # with the edit undone
    assert "already finished" in cli(*train("off")).err
    for command in ("generate", tmp_path / "on"), train("on"):
        assert "ModelConfig has no field parallel" in cli(*command, status=2).err


def test_a_mixture_of_experts_balances_alike_however_it_is_run(edited, train, tmp_path):
    *trained, exported = edited(
        "moe",
        train("whole"),
        train("split", "--accumulate", 2, "--remat", "--pause-at", 3),
        train("split"),
        ("export", tmp_path / "whole", "--out", tmp_path / "hf"),
        check=tmp_path / "whole",
    )
    assert [result.status for result in trained] == [0] * 3 and json.loads(trained[2].out)["resumed_from"] == 3
    whole, split = (runs.read_metrics(tmp_path / name)[0] for name in ("whole", "split"))
    assert split["balance"] == pytest.approx(whole["balance"], rel=0.02) and 0.02 <= whole["balance"] < 0.023
    assert_refused([exported], "cannot be exported")


def test_another_schedule_is_another_run(cli, edited, train, tmp_path):
    cli(*train("run"))
    again, opened = edited("schedule", train("run"), ("generate", tmp_path / "run", "--max-new-tokens", 1))
    assert_refused([again], "different code", "schedule")
    assert opened.status == 0


def test_a_comment_changes_nothing(cli, edited, train, tmp_path):
    cli(*train("before"))
    cli(*train("paused", "--pause-at", 10))
    after, resumed = edited("comment", train("after"), train("paused"))
    assert json.loads(resumed.out)["resumed_from"] == 10 and "Warning" not in after.err + resumed.err
    assert (
        stored_arrays(tmp_path / "before", 20)
        == stored_arrays(tmp_path / "after", 20)
        == stored_arrays(tmp_path / "paused", 20)
    )


def test_a_loop_with_a_comprehension_resumes_its_own_run(edited, train):
    edited("comprehension", train("run", "--pause-at", 10))
    assert json.loads(edited("comprehension", train("run"))[0].out)["resumed_from"] == 10


def test_an_edit_to_sampling_beams_or_perplexity_reaches_the_commands(cli, edited, trained, prose):
    generate = "generate", trained, "--prompt", "the", "--json", "--max-new-tokens", 20
    commands = (
        (*generate, "--top-p", 0.999, "--temperature", 9),
        (*generate, "--beams", 2),
        ("eval", trained, "--data", prose, "--json"),
    )
    sampled, searched, scored = (json.loads(result.out) for result in edited("decoding", *commands))
    assert sampled["completions"][0]["tokens"] == cli(*generate, "--greedy").json["completions"][0]["tokens"]
    assert len(searched["completions"][0]["tokens"]) == 3
    assert scored["perplexity"] == 2 * cli(*commands[2]).json["perplexity"]
