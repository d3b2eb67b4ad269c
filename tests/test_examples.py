import os
import runpy
import sys
from pathlib import Path

import pytest
from mypy import api

import minillm
from minillm import Beam, Greedy, generate, load

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        file = ROOT / "examples" / name
        assert len(file.read_text("utf-8").splitlines()) < 70
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(file))

    return run


def test_training_by_hand_learns(example, prose):
    assert example("train_by_hand.py", prose, 100)["result"].loss < 1


def test_decoding_by_hand_gives_generates_tokens(example, trained):
    names = example("decode_by_hand.py", trained, "the mat. ")
    for name, strategy in ("greedy", Greedy()), ("beam", Beam(width=3)):
        [expected] = generate(load(trained), "the mat. ", strategy=strategy, max_new_tokens=12)
        assert names["results"][name] == expected.tokens
    logprobs = names["np"].log([0.5, 0.25, 0.13, 0.12])
    for name, value in ("top_p", 0.76), ("top_k", 3):
        assert {names[name](logprobs, value) for _ in range(99)} == {0, 1, 2}


@pytest.mark.slow
def test_an_ablation_ends_in_a_table_and_a_verdict(example, prose, tmp_path, capsys):
    names = example("own_block.py", prose, tmp_path, 5)
    _, best, other, verdict = capsys.readouterr().out.splitlines()
    assert {best.split()[0], other.split()[0]} == {"rope", "alibi"} and best.split()[1] != other.split()[1]
    assert "The lead of" in verdict and "the seeds' noise" in verdict
    scored = minillm.compare(list(names["classes"]), prose, model=list(names["classes"].values()))
    assert [len(group.models) for group in scored.groups] == [3, 3] and scored.groups[1].difference.noise == "both"


def test_the_search_for_induction_heads_runs(example, trained):
    names = example("induction_heads.py", trained)
    tokens, repeat, length = names["tokens"], names["repeat"], names["length"]
    assert (tokens[:, repeat + 1] == tokens[:, repeat - length + 1]).all() and names["scores"].shape == (1, 2)
    assert names["others"][0] != names["loss_on_the_repeat"]([])


def test_mypy_sees_every_public_name_and_a_users_mistakes(tmp_path, monkeypatch):
    right = [f"minillm.{name}" for name in minillm.__all__] + [
        "minillm.TrainConfig(data=Path('a'), out=Path('b'), steps=3)",
        "minillm.generate(minillm.load('a'), 'b', seed=1)[0].text.upper()",
    ]
    wrong = [
        "minillm.perplexty",
        "minillm.Sample(top_p='high')",
        "minillm.generate(minillm.load('a'), 'b', temperature=1)",
        "minillm.perplexity('a/path', 'text')",
        "minillm.TrainConfig(steps='many')",
    ]
    (tmp_path / "script.py").write_text("\n".join(["import minillm; from pathlib import Path", *right, *wrong]))
    # Other packages are not followed: that would take a minute.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\nignore_missing_imports = True\n")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    options = "--config-file", tmp_path / "mypy.ini", "--cache-dir", os.devnull, "--no-site-packages"
    report = api.run(list(map(str, [*options, tmp_path / "script.py"])))[0]
    lines = {int(line.split("script.py:")[1].split(":")[0]) for line in report.splitlines() if ": error:" in line}
    assert lines == set(range(len(right) + 2, len(right) + len(wrong) + 2)), report
    assert all(getattr(minillm, name).__name__ == name for name in minillm.__all__)
