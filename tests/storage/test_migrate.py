"""Programs written against a release keep working, and what it stored keeps opening."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from minillm import (
    Corpus,
    Greedy,
    Sample,
    TrainConfig,
    generate,
    load,
    perplexity,
    stream,
    train,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
LEARNED = FIXTURES / "format-1-learned"
EXPECTED = json.loads((LEARNED / "expected.json").read_text())
FORMAT_2 = json.loads((FIXTURES / "format-2/expected.json").read_text())


def test_a_released_model_still_knows_its_text():
    checkpoint = load(LEARNED / EXPECTED["runs"][0]["run"])
    [result] = generate(checkpoint, EXPECTED["prompt"], strategy=Greedy(), max_new_tokens=40)
    assert (result.tokens, result.text) == (EXPECTED["tokens"], EXPECTED["text"])
    loss = perplexity(checkpoint, Corpus.from_files(LEARNED / "story.txt")).loss
    assert loss == pytest.approx(EXPECTED["loss"], abs=1e-5)
    options = dict(strategy=Sample(top_k=1), max_new_tokens=40, seed=0, stop=" river", speculative=False)
    options |= dict(no_repeat_ngram=0, repetition_penalty=1.0)
    assert "".join(stream(checkpoint, EXPECTED["prompt"], **options)) == " stands in the shallow"


@pytest.mark.parametrize("run", EXPECTED["runs"], ids=["new model", "fine-tuning", "a table read as text"])
def test_a_released_command_finds_its_folder_and_ends_where_the_release_would(cli, tmp_path, monkeypatch, run):
    monkeypatch.chdir(shutil.copytree(LEARNED, tmp_path / "copy"))
    result = cli("train", *run["flags"].split(), "--json").json
    assert (Path(result["run"]), result["resumed_from"]) == (Path(run["run"]), run["resumed_from"])
    assert result["validation"]["loss"] == pytest.approx(run["final_loss"], rel=1e-3)


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_paused_run_of_format_2_opens_and_ends_where_the_release_would(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2", tmp_path / "copy"))
    Path("own_model.py").write_text(
        Path("own_model.py").read_text().replace("visible", "mask").replace("dropout_keys", "rng")
    )
    expected, code = FORMAT_2[name], runpy.run_path("own_model.py")
    model, loss = (dict(model=code["OwnGPT"]), dict(loss=code["smoothed"])) if name == "own model" else ({}, {})
    checkpoint = load(expected["run"], **model)
    assert perplexity(checkpoint, "The heron stands, 3 and one?").loss == pytest.approx(expected["loss"], abs=1e-5)
    [sample] = generate(checkpoint, "The", seed=0, max_new_tokens=8, speculative=name == "a drafter")
    assert sample.tokens == expected["tokens"]
    result = train(TrainConfig(**expected["settings"]), **model, **loss)
    assert (Path(result.run), result.resumed_from, result.step) == (Path(expected["run"]), 3, expected["steps"])
    tolerance = 0.1 if name == "minutes" else 1e-3  # rounding has 375 steps to grow in
    assert (result.drafts or result.validation).loss == pytest.approx(expected["final_loss"], rel=tolerance)


FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_format_1_run_opens_and_resumes(cli, tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    checkpoint = load(FIXTURE / "run")
    assert perplexity(checkpoint, expected["text"]).loss == pytest.approx(expected["loss"], abs=1e-4)
    assert generate(checkpoint, "the", strategy=Greedy(), max_new_tokens=8)[0].tokens == expected["tokens"]
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    result = cli("train", "--data", FIXTURE / "text.txt", "--out", run, *expected["flags"], "--json").json
    assert result["resumed_from"] == checkpoint.step
    assert result["validation"]["loss"] == pytest.approx(expected["final_loss"], abs=1e-2)
