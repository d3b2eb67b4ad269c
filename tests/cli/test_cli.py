import json
import math
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import PROSE, SMALL, finish, flags, next_logprobs, random_checkpoint, random_model, spawn
from matplotlib.figure import Figure

import minillm
from minillm.cli import plots
from minillm.cli.parser import parse
from minillm.system import hardware
from minillm.tokenization.tokenizer import train_bpe

HOSTILE = "[red]$\\x^$ :smile: \x1b[2J<é"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=os.environ)


def test_help_and_a_mistyped_flag_never_import_jax():
    result = python(
        "import contextlib, sys; from minillm.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "assert main(['train', '--stepz', '1']) == 2 and 'jax' not in sys.modules"
    )
    assert "--val-data" in result.stdout and "closest flag is --steps" in result.stderr


@pytest.mark.parametrize(
    "line, hint", [("train books/", "--data"), ("generate run Hello", "--prompt"), ("train --lr=1", "--learning-rate")]
)
def test_a_forgotten_or_misnamed_flag_is_suggested(line, hint):
    with pytest.raises(minillm.UsageError, match=hint):
        parse(line.split())


def test_the_library_leaves_jaxs_settings_alone():
    code = "import jax, flax.nnx, optax; before = dict(jax.config.values); from minillm import *\n"
    assert python(code + "print(all(jax.config.values[k] == v for k, v in before.items()))").stdout == "True\n"


def test_arguments_are_utf8_in_an_ascii_locale():
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "\\xc3|\\xa9\n195 169\n" in finish(spawn("tokenize", "é", "--tokenizer", "bytes", **ascii_only))[0]


def test_generate_json_and_text(cli, trained):
    command = "generate", trained, "--prompt", "the cat", "--greedy", "--stop", "mat"
    first, second = cli(*command, "--prompt", "", "--max-new-tokens", 12, "--json").json["completions"]
    assert list(first) == ["prompt", "text", "tokens", "logprob", "finish"]
    assert (first["text"], second["prompt"], second["finish"]) == (" sat on the ", "", "length")
    assert cli(*command).out == "the cat sat on the \n"
    assert cli(*command, "--speculative", "--json").json["completions"][0]["tokens_per_pass"] > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate RUN --greedy --top-k 5", "--greedy and --top-k"),
        ("generate RUN --beams 2 --seed 0", "--beams and --seed"),
        ("generate RUN --length-penalty 2", "--beams"),
        ("generate RUN --beams 0", "--beams"),
        ("eval RUN", "--data"),
        ("eval RUN --data RUN --show --json", "--show"),
        ("params RUN --width 8", "--width"),
        ("params --vocab-size 0", "--vocab-size"),
        ("tokenize a --tokenizer bpe:300", "learned during training"),
        ("plot positions --out a.gif", ".png or .svg"),
        ("train --processes 2", "--coordinator"),
    ],
)
def test_mistakes_get_one_line(cli, trained, arguments, message):
    result = cli(*(trained if part == "RUN" else part for part in arguments.split()), status=2)
    assert message in result.err and result.err.count("\n") == 1 and not result.out


def test_tokenize(cli, trained):
    result = cli("tokenize", "é b", "--tokenizer", trained, "--json").json
    assert (result["tokens"], result["pieces"]) == ([195, 169, 32, 98], ["\\xc3", "\\xa9", " ", "b"])
    assert (result["characters_per_token"], result["words_per_token"]) == (0.75, 0.5)
    assert cli("tokenize", "", "--tokenizer", "bytes", "--json").json["words_per_token"] is None


def test_predict(cli, trained):
    logprobs = next_logprobs(minillm.load(trained).model, list(b"on the mat. "))
    result = cli("predict", trained, "--prompt", "on the mat. ", "--top-k", 2, "--json").json
    assert [candidate["token"] for candidate in result["candidates"]] == np.argsort(-logprobs)[:10].tolist()
    assert [candidate["kept"] for candidate in result["candidates"]] == [True] * 2 + [False] * 8
    assert result["candidates"][0]["probability"] == pytest.approx(math.exp(logprobs.max()), abs=1e-5)
    assert result["entropy"] == pytest.approx(-np.exp(logprobs) @ logprobs, abs=1e-4)
    shown = cli("predict", trained, "--prompt", "a dog ran in the p", "--temperature", 0).out
    assert "removed" in shown and "token 2: 'r'" in shown and "token 3: 'k'" in shown
    with pytest.raises(minillm.UsageError, match="Sample"):
        minillm.predict(minillm.load(trained), "a", strategy=minillm.Greedy())


def test_compare_ranks_by_bits_per_byte_across_tokenizers(cli, trained, prose, tmp_path):
    minillm.save(minillm.Checkpoint(random_model(vocab_size=270), train_bpe([PROSE], 270)), tmp_path / "[b]pe")
    minillm.save(random_checkpoint(), tmp_path / "bytes")
    result = cli("compare", tmp_path / "[b]pe", trained, "--data", prose, "--json").json
    assert (result["ranked_by"], result["models"][0]["model"]) == ("bits_per_byte", str(trained))
    assert "width" in result["models"][0]["settings"] and "heads" not in result["models"][0]["settings"]
    assert result["models"][0]["tokens_trained"] == minillm.load(trained).step * 8 * 32
    assert cli("compare", tmp_path / "bytes", trained, "--data", prose, "--json").json["ranked_by"] == "loss"
    assert "Not ranked" in cli("compare", tmp_path / "bytes", trained).out


@pytest.mark.parametrize("colour", [False, True])
def test_views_keep_text_as_text_in_a_narrow_terminal(cli, trained, tmp_path, monkeypatch, colour):
    for name, value in dict(COLUMNS="30", TERM="xterm-256color", FORCE_COLOR="1" * colour, NO_COLOR="").items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": HOSTILE}))
    for command in [
        ("eval", trained, "--data", tmp_path / "a.jsonl", "--show"),
        ("generate", trained, "--prompt", HOSTILE, "--max-new-tokens", 0),
        ("tokenize", HOSTILE, "--tokenizer", "bytes"),
    ]:
        out = cli(*command).out
        assert ("\x1b" in out) == (colour and command[0] != "generate")
        plain = re.sub("\x1b\\[[\\d;]*m|[|¹²³]", "", out)
        assert "[red]$\\x^$ :smile: \\x1b[2J<" + ("\\xc3\\xa9" if command[0] == "tokenize" else "é") in plain
    assert "…" not in cli("params", "--preset", "gpt2-xl").out


@pytest.mark.parametrize("kind", ["temperature", "layers", "positions", "runs"])
def test_plots(cli, trained, tmp_path, kind):
    (tmp_path / "_$x^$").symlink_to(trained)
    arguments = {"positions": [], "runs": [tmp_path / "_$x^$"]}.get(kind, [trained, "--prompt", HOSTILE])
    for name in "a.png", "a.svg":
        cli("plot", kind, *arguments, "--out", tmp_path / name)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    labels = "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"temperature": "[red]$\\x^$", "layers": "'\\x1b'", "positions": "RoPE", "runs": "_$x^$"}[kind] in labels


def test_bfloat16_for_one_prompt_on_a_cpu_gets_a_note(cli, trained):
    notes = [cli("generate", trained, "--max-new-tokens", 0, "--dtype", x).err for x in ("bfloat16", "float32")]
    assert ["faster in float32" in note for note in notes] == [hardware.platform() == "cpu", False]


@pytest.mark.slow
def test_runs_with_different_tokenizers_are_drawn_in_bits_per_byte_and_flops_on_a_log_axis(
    cli, trained, prose, tmp_path
):
    command = "train", *flags(data=prose, out=tmp_path / "bpe", **SMALL | dict(tokenizer="bpe:280", steps=4))
    cli(*command, "--pause-at", 2)
    assert (
        "Plot each separately"
        in cli("plot", "runs", trained, tmp_path / "bpe", "--out", tmp_path / "a.png", status=2).err
    )
    validation = cli(*command, "--json").json["validation"]
    plots.runs(figure := Figure(), [str(trained), str(tmp_path / "bpe")], "flops", False)
    assert figure.axes[1].lines[1].get_ydata()[-1] == pytest.approx(validation["bits_per_byte"])
    assert figure.axes[0].get_xscale() == "log"
    cli("plot", "runs", trained, "--x", "flops", "--out", tmp_path / "a.svg")
    assert re.search(r">1e\+\d\d<", svg := (tmp_path / "a.svg").read_text("utf-8")) and "mathdefault" not in svg


def test_many_runs_through_a_pipe_get_a_line_each_with_whole_numbers(cli, trained, tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    runs = [tmp_path / (letter * 70) for letter in "abcde"]
    for run in runs:
        run.symlink_to(trained)
    header, *rows = cli("compare", *runs).out.splitlines()[:6]
    loss = json.loads((trained / "result.json").read_text())["validation"]["loss"]
    assert header.split() == ["parameters", "tokens", "trained", "FLOPs", "step", "loss"]
    assert [row.split()[::5] for row in rows] == [[run.name, f"{loss:.4f}"] for run in runs]
