"""Sequence-to-sequence tasks, from a table without a header to scored predictions."""

import csv
import json
import random
import unicodedata

import pytest
from helpers import SMALL, flags, random_checkpoint, write_rows

from minillm import Corpus, Greedy, TrainConfig, evaluate_task, export, generate, load, perplexity, train
from minillm.data.files import ReadOptions
from minillm.storage import runs
from minillm.training.data_defaults import DataKind, data_defaults
from minillm.training.objectives import Objective, Validation

SOUNDS = {"a": "aː", "é": "eː", "k": "kʰ", "s": "t͡s"}
WORDS = sorted({"".join(random.Random(n).choices(list(SOUNDS), k=2 + n % 3)) for n in range(900)})
FIELDS = dict(prompt_field=1, text_field=2)


def spoken(word):
    return " ".join(map(SOUNDS.get, word))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("g2p")
    (folder / "words").write_text("".join(f"{word}\t{spoken(word)}\n" for word in WORDS), "utf-8")
    shape = dict(layers=2, width=32, heads=2, batch_size=32, steps=500, dropout=0.0)
    train(TrainConfig(data=folder / "words", out=folder / "run", **FIELDS, **shape))
    return folder


def test_the_separator_is_never_typed_or_shown_and_the_logprob_agrees_with_eval(cli, folder):
    assert cli("generate", folder / "run", "--prompt", "kas", "--greedy").out == "kas\tkʰ aː t͡s\n"
    checkpoint = load(folder / "run")
    [result] = generate(checkpoint, "ka", strategy=Greedy())
    scored = perplexity(checkpoint, Corpus.from_rows([{"prompt": "ka", "completion": result.text}]))
    assert (result.text, scored.tokens) == ("kʰ aː", 3)
    assert result.logprob == pytest.approx(-3 * scored.loss, abs=1e-5)


@pytest.mark.parametrize("beams", [[], ["--beams", 3]])
def test_task_groups_by_prompt_and_measures_the_distance_to_the_closest_answer(cli, folder, tmp_path, beams):
    decomposed = unicodedata.normalize("NFD", "ék")
    rows = [("ka", "kʰ"), ("ka", "kʰ aː"), (decomposed, "eː kʰ"), ("sa", "t͡s aː kʰ"), ("a" * 200, "aː")]
    (tmp_path / "test").write_text("".join(f"{a}\t{b}\n" for a, b in rows), "utf-8")
    options = flags(data=tmp_path / "test", per_example=tmp_path / "out.csv", **FIELDS)
    result = cli("task", folder / "run", *options, *beams, "--json")
    expected = dict(examples=4, accuracy=0.5, edit_distance=(3 + 2) / 4, token_error_rate=(1 + 1) / (2 + 2 + 3 + 1))
    assert result.json.items() >= expected.items() and "too long" in result.err
    with open(tmp_path / "out.csv", encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == ["kʰ aː", "kʰ aː", "eː kʰ", "t͡s aː", ""]


def test_cut_outputs_are_counted_and_the_default_limit_is_the_context(cli, folder):
    prompts = "--prompt", "kaka", "--prompt", "ka"
    assert (
        "1 of 2 outputs were truncated"
        in cli("generate", folder / "run", *prompts, "--greedy", "--max-new-tokens", 3).err
    )
    assert "truncated" not in cli("generate", folder / "run", *prompts, "--greedy").err
    endless = random_checkpoint(scale=0.0, context=150, layers=1)
    assert len(generate(endless, "ab", strategy=Greedy())[0].tokens) == 100
    tokenizer = load(folder / "run").tokenizer
    endless = type(endless)(random_checkpoint(scale=0.0, context=150, layers=1, vocab_size=300).model, tokenizer)
    assert len(generate(endless, "ka", strategy=Greedy())[0].tokens) == 150 + 1 - 3


def test_several_prompt_columns_are_joined_by_tabs(tmp_path):
    (tmp_path / "a").write_text("go\twent\tPST\nsee\tsaw\tPST\n")
    corpus = Corpus.from_files(tmp_path / "a", prompt_field=[1, 3], text_field=2)
    assert [(x.prompt, *x.blocks) for x in corpus.documents()] == [("go\tPST", "went"), ("see\tPST", "saw")]
    assert ReadOptions(2, [1, 3]) == ReadOptions("2", ("1", "3"))


def test_the_best_checkpoint_has_the_best_exact_match_whatever_its_loss(folder, tmp_path, monkeypatch, caplog):
    losses, exact = iter([1.0, 3.0, 2.0, 4.0]), iter([0.0, 0.5, 0.5, 0.2])
    monkeypatch.setattr(Objective, "validate", lambda *_: Validation(next(losses), 0.01))
    monkeypatch.setattr(Objective, "exact_matches", lambda *_: {"val_exact": next(exact)})
    result = train(TrainConfig(data=folder / "words", out=tmp_path / "run", eval_every=5, **FIELDS, **SMALL))
    assert result.best_step == load(result.run).step == 15 and "overfitting" not in caplog.text


def test_more_epochs_get_more_regularization():
    kind = DataKind.of(Corpus.from_rows([{"prompt": str(n), "completion": "a"} for n in range(1000)]))
    few, many = (data_defaults(TrainConfig(epochs=epochs), kind, None) for epochs in (2, 300))
    assert few["dropout"] == 0 < many["dropout"] and few["weight_decay"] < many["weight_decay"]
    assert (few["preset"], few["tokenizer"]) == ("seq2seq", "symbols")


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
KINDS = {
    "prose": [{"text": " ".join(WORDS)}],
    "lines": [{"text": word} for word in WORDS],
    "a separator": [{"prompt": word, "completion": spoken(word)} for word in WORDS],
    "no separator": [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(50)],
    "chats": [{"messages": CHAT}],
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_prompts_and_scores_as_its_run_does(tmp_path, kind):
    data = write_rows(tmp_path / "a.jsonl", KINDS[kind])
    data = Corpus.from_texts(KINDS[kind][0]["text"]) if kind == "prose" else Corpus.from_files(data)
    settings = {name: SMALL[name] for name in ("layers", "heads", "width", "batch_size")}
    run = load(train(TrainConfig(data=data, val_data=data, steps=1, out=tmp_path / "run", **settings)).run)
    export(run, tmp_path / "hf")
    exported, row = load(tmp_path / "hf"), [{"context": "1+1=", "continuation": "2"}]
    assert exported.tokenizer.traits == run.tokenizer.traits and run.tokenizer.separator == (kind == "a separator")
    assert exported.tokenizer.encode_prompt("ké=") == run.tokenizer.encode_prompt("ké=")
    assert perplexity(exported, data).loss == pytest.approx(perplexity(run, data).loss, abs=1e-5)
    assert evaluate_task(exported, row).perplexity == pytest.approx(evaluate_task(run, row).perplexity, rel=1e-4)
    assert "token_type_ids" not in json.loads((tmp_path / "hf/tokenizer_config.json").read_text())["model_input_names"]
    assert runs.read_header(run.folder)["examples"] == (kind != "prose")
