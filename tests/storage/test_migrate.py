"""What a release stored opens whole, and resumes to that release's loss. The fixtures never change."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

from minillm import Corpus, Greedy, ModelConfig, TrainConfig, UsageError, generate, load, perplexity, train
from minillm.core.parameters import params_of
from minillm.storage import native, runs
from minillm.training.compiled_step import by_name
from minillm.training.run import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def expected_of(fixture):
    return json.loads((FIXTURES / fixture / "expected.json").read_text())


LEARNED = expected_of("format-1-learned")
LATER = [
    (fixture, name) for fixture in ("format-2", "format-3", "format-4", "format-5") for name in expected_of(fixture)
]
MINUTES_AT_12 = 3.537422741369606  # format 2's run under its release; by its last step, rounding has grown too large


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of a fixture. Whatever resumes there must begin from the stored arrays, each and all."""
    resumed = []

    def restore(run, real=Run.restore):
        folder = runs.step_folder(run.folder.path, run.step)
        folder = folder if folder.exists() else runs.step_folder(run.folder.path, run.step, runs.BEFORE_DECAY)
        stored = {k: x for file in folder.glob("*.safetensors") for k, x in safetensors.numpy.load_file(file).items()}
        state = real(run)
        np.testing.assert_equal({name: np.array(x) for name, x in by_name(state).items()}, stored)
        resumed.append(state.step == run.step and len(stored) > len(state.params | state.frozen))
        return state

    monkeypatch.setattr(Run, "restore", restore)
    yield lambda fixture: monkeypatch.chdir(shutil.copytree(FIXTURES / fixture, tmp_path / "copy"))
    assert all(resumed)


def own_code(name):
    if name == "own model":  # with the changelog's upgrade step
        program = Path("own_model.py")
        program.write_text(program.read_text().replace("visible", "mask").replace("dropout_keys", "rng"))
        code = runpy.run_path(str(program))
        return dict(model=code["OwnGPT"]), dict(loss=code["smoothed"])
    return {}, dict(optimizer=optax.adamw) if name == "own optimizer" else {}


def test_every_checkpoint_opens_array_by_array_and_owes_nothing_to_todays_defaults():
    headers = sorted(FIXTURES.rglob(runs.HEADER))
    assert len(headers) == 42
    for folder in (file.parent for file in headers):
        header = runs.read_header(folder)
        assert header["model"].keys() == native.stored_config(ModelConfig()).keys()
        if not header["class"]:
            opened = {name: np.array(x) for name, x in params_of(load(folder).model).items()}
            np.testing.assert_equal(opened, safetensors.numpy.load_file(folder / runs.WEIGHTS))


def test_a_format_1_model_still_knows_its_text():
    checkpoint = load(FIXTURES / "format-1-learned" / LEARNED["runs"][0]["run"])
    [result] = generate(checkpoint, LEARNED["prompt"], strategy=Greedy(), max_new_tokens=40)
    assert (result.tokens, result.text) == (LEARNED["tokens"], LEARNED["text"])
    loss = perplexity(checkpoint, Corpus.from_files(FIXTURES / "format-1-learned/story.txt")).loss
    assert loss == pytest.approx(LEARNED["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_format_1_run_with_an_encoder_opens_and_resumes(cli, enter):
    enter("format-1")
    expected, checkpoint = expected_of("format-1"), load("run")
    assert perplexity(checkpoint, expected["text"]).loss == pytest.approx(expected["loss"], abs=1e-4)
    result = cli("train", "--data", "text.txt", "--out", "run", *expected["flags"], "--json").json
    assert result["resumed_from"] == checkpoint.step
    assert result["validation"]["loss"] == pytest.approx(expected["final_loss"], rel=1e-4)


@pytest.mark.parametrize("run", LEARNED["runs"], ids=["new model", "fine-tuning", "a table read as text"])
def test_a_format_1_command_finds_its_folder_and_ends_where_the_release_would(cli, enter, run):
    enter("format-1-learned")
    flags = run["flags"]
    if "rows.csv" in flags:
        cli("train", *flags.split(), status=2)
        Path("rows.csv").rename("rows.txt")
        flags = f"{flags.replace('.csv', '.txt')} --out {run['run']}"
    result = cli("train", *flags.split(), "--json").json
    assert (Path(result["run"]), result["resumed_from"]) == (Path(run["run"]), run["resumed_from"])
    assert result["validation"]["loss"] == pytest.approx(run["final_loss"], rel=1e-3)


@pytest.mark.parametrize(("fixture", "name"), LATER)
def test_a_paused_run_opens_and_reaches_its_releases_loss(enter, fixture, name):
    enter(fixture)
    expected, (model, functions) = expected_of(fixture)[name], own_code(name)
    checkpoint = load(expected["run"], **model)
    assert perplexity(checkpoint, "The heron stands, 3 and one?").loss == pytest.approx(expected["loss"], abs=1e-5)
    [sample] = generate(checkpoint, "The", seed=0, max_new_tokens=8, speculative=name == "a drafter")
    assert sample.tokens == expected["tokens"]

    for pause_at in 6, 12:  # the second time, from a checkpoint of today's format
        result = train(TrainConfig(**expected["settings"], pause_at=pause_at), **model, **functions)
        assert (Path(result.run), result.resumed_from) == (Path(expected["run"]), pause_at // 2)
    loss = expected.get("loss_at_12") or (MINUTES_AT_12 if name == "minutes" else expected["final_loss"])
    measured = result.validation if fixture == "format-5" else result.drafts or result.validation
    assert (measured.loss, result.steps) == (pytest.approx(loss, 1e-4), expected["steps"])


def test_a_finished_run_is_reported_and_trains_longer_with_the_tail_that_it_held_out(enter):
    enter("format-4")
    expected = expected_of("format-4")["its own tail"]
    config = TrainConfig(**expected["settings"], out="finished")
    assert train(config).validation.loss == expected["loss_at_12"]
    assert train(replace(config, steps=20)).validation.loss == pytest.approx(expected["loss_at_20"], 1e-4)


@pytest.mark.parametrize(("fixture", "name"), [("format-4", "its own tail"), ("format-5", "prose with dropout")])
def test_an_older_run_does_not_resume_under_an_edited_model(enter, monkeypatch, fixture, name):
    enter(fixture)
    expected = expected_of(fixture)[name]
    monkeypatch.setattr(jax.nn, "gelu", lambda x, approximate: jax.nn.relu(x))
    with pytest.raises(UsageError, match="different code"):
        train(TrainConfig(**expected["settings"], out=expected["run"]))


@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize("what", ["text", "targets"])
def test_an_older_run_whose_files_now_read_otherwise_is_refused_with_a_way_on(enter, monkeypatch, out, what):
    enter("format-2")
    expected = expected_of("format-2")["a Llama on pairs"]
    if what == "text":
        Path("pairs.jsonl").write_text(Path("pairs.jsonl").read_text().replace(" ", "  "))
    else:
        monkeypatch.setattr("minillm.data.store.TokenStore.mask", lambda _, begins, n: np.ones((len(begins), n), bool))
    with pytest.raises(UsageError, match="earlier release.*--init checkpoints.pairs-42300c"):
        train(TrainConfig(**expected["settings"], out=expected["run"] if out else None))


def test_a_model_without_a_record_of_its_text_needs_val_data_for_other_files(cli, enter, prose):
    enter("format-4")
    command = "train", "--init", expected_of("format-4")["its own tail"]["run"], "--data", prose, "--steps", 1
    assert "Give --val-data" in cli(*command, status=2).err
