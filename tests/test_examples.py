import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import BYTES, random_model
from mypy import api

import minillm
from minillm import Checkpoint, save
from minillm.core.parameters import params_of
from minillm.experiments.model_class import abstract_model, assemble

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        file = ROOT / "examples" / name
        assert len(file.read_text("utf-8").splitlines()) < 100
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(file))

    return run


@pytest.mark.slow
def test_an_ablation_ends_in_a_table_and_a_verdict(example, prose, tmp_path, capsys):
    names = example("own_block.py", prose, tmp_path, 5)
    _, best, other, verdict = capsys.readouterr().out.splitlines()
    assert {best.split()[0], other.split()[0]} == {"rope", "alibi"} and best.split()[1] != other.split()[1]
    assert "The lead of" in verdict and "seed variance" in verdict
    scored = minillm.compare(list(names["classes"]), prose, model=list(names["classes"].values()))
    assert [len(group.models) for group in scored.groups] == [3, 3] and scored.groups[1].difference.noise == "both"


def test_the_search_for_induction_heads_finds_a_planted_one(example, tmp_path):
    """Head 1 looks 14 places back, which in the example's text is where the token to copy stands, and copies it."""
    config = random_model(layers=1, width=128, context=32, positions="learned").config
    params = {name: np.zeros(x.shape, "f") for name, x in params_of(abstract_model(config)).items()}
    params |= {name: np.ones(128, "f") for name in ("h.0.ln_1.weight", "ln_f.weight")}
    params["wpe.weight"][:, :32] = 8 * np.eye(32)
    params["wte.weight"][:, 64:] = np.random.default_rng(0).choice([-1, 1], (257, 64))
    qkv = params["h.0.attn.c_attn.weight"]
    qkv[:32, 64:96], qkv[:32, 192:224], qkv[64:, 320:] = 3 * np.eye(32, k=-14), np.eye(32), np.eye(64)
    params["h.0.attn.c_proj.weight"][64:, 64:] = 9 * np.eye(64)
    save(Checkpoint(assemble(config, params), BYTES), tmp_path / "planted")
    names = example("induction_heads.py", tmp_path / "planted")
    assert names["scores"][0, 1] > 0.9 > 0.1 > names["scores"][0, 0]
    assert max(names["others"]) < 0.1 < 5 < names["loss_on_the_repeat"](names["ranked"][:1])


@pytest.mark.slow
def test_the_balancing_loss_balances_the_experts(example, prose, tmp_path):
    imbalances = example("mixture_of_experts.py", prose, tmp_path)["imbalances"]
    assert imbalances["Balanced"] < 1.1 < imbalances["Unbalanced"]


@pytest.mark.slow
def test_the_planning_example_makes_right_graphs_and_ends_in_its_two_lines(example, tmp_path, capsys):
    names = example("planning.py", tmp_path, 2)
    assert re.search(r"\nnext token( 0\.\d\d){3}\nlook-ahead( 0\.\d\d){3}\n$", capsys.readouterr().out)
    edges = [frozenset(re.findall("..", row["prompt"][:-2])) for row in names["rows"]]
    assert len(set(edges)) == len(edges)
    for row, own in zip(names["rows"], edges, strict=True):
        path = row["prompt"][-2] + row["completion"]
        assert {path[n : n + 2] for n in range(3)} < own and path[-1] == row["prompt"][-1]


def test_the_scaling_study_recovers_a_known_law(example, monkeypatch, tmp_path):
    def train(config):
        """With these exponents the best size is a power 0.6 of compute."""
        size = 24 * config.width**2 + 283 * config.width
        loss = 10 / size**0.2 + 50 / (config.flops / 6 / size) ** 0.3
        return SimpleNamespace(validation=SimpleNamespace(loss=loss))

    monkeypatch.setattr(minillm, "train", train)
    names = example("scaling_law.py", "any.txt", tmp_path)
    assert names["size_law"][1] == pytest.approx(0.6, abs=0.05) and (tmp_path / "scaling-law.png").exists()
    assert names["reached"] == pytest.approx(names["predicted"], rel=0.005)
    with pytest.raises(SystemExit, match="at an end"):
        example("scaling_law.py", "any.txt", tmp_path, 1e-5)


@pytest.mark.slow
def test_the_notebook_runs_and_stores_no_outputs(tmp_path):
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    manager = dict(transport="ipc", ip=str(tmp_path / "kernel")) if os.name == "posix" else {}
    config = Config(KernelManager=manager)
    place = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, skip_cells_with_tag="install", resources=place, config=config).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "Is 184 even? Yes." in shown and "Is 197 even? No." in shown and "image/png" in shown
    assert "Training" in shown and "ipywidgets" not in shown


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
