"""Scores come back on the user's own rows."""

import csv
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
from helpers import BYTES, OURS, foreign, next_logprobs, random_checkpoint, random_model, read_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st

import minillm
from minillm import Checkpoint, Corpus, UsageError, evaluate_task, perplexity, score
from minillm.data import corpus, files, store
from minillm.evaluation import spans
from minillm.tokenization.foreign import ForeignTokenizer
from minillm.tokenization.tokenizer import Tokenizer

TABLE = [
    {"Item": 1, "source": "a book", "note": "=1+1", "Sentence": "the cat sat."},
    {"Item": 2, "source": "-3.5", "note": None, "Sentence": None},
    {"Item": 3, "source": 'é, "so"\nand on', "note": "@x", "Sentence": "café  naïve 🙂"},
    {"Item": 4, "source": None, "note": None, "Sentence": None},
]


def with_tokenizer(tokenizer):
    return Checkpoint(random_model(vocab_size=tokenizer.vocab_size), tokenizer)


def of_words():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<e>": 0, "<unk>": 1, "the": 2, "cat": 3}, "<unk>"))
    made.normalizer, made.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(["<e>", "<unk>"])
    return with_tokenizer(ForeignTokenizer(json.loads(made.to_str()), 0, [0], False))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    minillm.save(random_checkpoint(), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_every_row_comes_back_in_order_with_its_own_fields(cli, model, tmp_path, kind):
    table, data = pd.DataFrame(TABLE), tmp_path / f"in.{kind}"
    write_rows(data, TABLE) if kind == "jsonl" else getattr(table, f"to_{kind}")(data, index=False)
    outputs = ["--per-document", tmp_path / "d.CSV", "--per-word", tmp_path / "w.jsonl", "--per-token", tmp_path / "t"]
    total = cli("eval", model, "--data", data, "--text-field", "sentence", *outputs, "--json").json
    back = pd.read_csv(tmp_path / "d.CSV")
    assert list(back)[:5] == ["Item", "input_source", "note", "Sentence", "document"]
    assert back["Item"].tolist() == [1, 2, 3, 4] and back["document"].tolist() == [0, 1, 2, 3]
    assert back["input_source"].tolist()[:3] == [row["source"] for row in TABLE[:3]]
    assert back["note"].dropna().tolist() == ["'=1+1", "'@x"]
    assert back["loss"].isna().tolist() == back["logprob"].isna().tolist() == [False, True, False, True]
    assert -back["logprob"].sum() == pytest.approx(total["loss"] * total["tokens"])
    assert (tmp_path / "d.CSV").read_bytes().startswith(b"\xef\xbb\xbf")
    words = read_rows(tmp_path / "w.jsonl")
    assert [(x["document"], x["word"]) for x in words[2:]] == [(0, "sat."), (2, "café"), (2, "naïve"), (2, "🙂")]
    assert words[0]["note"] == "=1+1" and "Sentence" not in words[0]
    assert {(x["document"], int(x["Item"])) for x in read_rows(tmp_path / "t")} == {(0, 1), (2, 3)}


def test_empty_rows_other_splits_and_late_columns_keep_their_places(cli, model, tmp_path):
    (tmp_path / "one.csv").write_text('text\nab\n""\ncd\n')
    cli("eval", model, "--data", tmp_path / "one.csv", "--per-document", tmp_path / "one.jsonl")
    assert [x["tokens"] for x in read_rows(tmp_path / "one.jsonl")] == [2, 0, 2]
    rows = [{"text": "a", "split": "train"}, {"text": "b", "split": "test", "loss": 1, "input_loss": [2]}]
    cli("eval", model, "--data", write_rows(tmp_path / "in.jsonl", rows), "--per-document", tmp_path / "out.csv")
    first, second = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert (first["loss"], second["input_input_loss"], second["input_loss"]) == ("", "1", "[2]")
    refused = cli("eval", model, "--data", tmp_path / "in.jsonl", "--per-word", tmp_path / "a.xlsx", status=2)
    assert "cannot write .xlsx" in refused.err


TEXTS = st.text("the ca.é🙂\n\t1", min_size=1, max_size=60).filter(str.strip)


@pytest.mark.parametrize("name", ["ours", "llama 2", "llama 3", "prefix", "words"])
@given(text=TEXTS, marked=st.booleans(), ends=st.booleans())
def test_words_are_spelt_as_in_the_text_and_add_up(name, text, marked, ends):
    checkpoint = of_words() if name == "words" else with_tokenizer(OURS if name == "ours" else foreign(name))
    text, words = checkpoint.tokenizer.piece(checkpoint.tokenizer.start) * marked + text, []
    result = perplexity(checkpoint, text, end_token=ends, on_word=words.append)
    assert [word.word for word in words] == text.split()
    assert sum(word.tokens for word in words) == result.tokens
    assert sum(word.surprisal or 0 for word in words) * math.log(2) == pytest.approx(result.loss * result.tokens)


def test_a_word_has_its_leading_space_and_a_token_that_begins_in_it(monkeypatch):
    def counts(checkpoint, texts, **options):
        words = []
        perplexity(checkpoint, texts, on_word=words.append, **options)
        return [word.tokens for word in words]

    assert counts(random_checkpoint(), "<|endoftext|> é  ab\n") == [0, 3, 5]
    assert counts(random_checkpoint(), "a bc", start_token=False) == [0, 3]
    assert counts(random_checkpoint(), Corpus.from_rows([{"prompt": "q:", "completion": "a bc"}])) == [1, 4]
    assert counts(of_words(), "The CAT, sat") == [1, 2, 1]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([("<e>", 0), ("a b", 0), (" ", -9), ("c", -9)], 0))
    assert counts(with_tokenizer(ForeignTokenizer(json.loads(made.to_str()), 0, [0], False)), "a b c") == [1, 0, 2]
    monkeypatch.setattr(corpus, "BLOCK", 8)  # a long document comes in pieces
    assert counts(random_checkpoint(), "abc de " * 9) == [3, 3, *[4, 3] * 7, 4, 4]


def test_every_row_of_a_task_comes_back_and_a_shot_is_never_scored(cli, model, tmp_path):
    (tmp_path / "in.csv").write_text("kind,answer,sentence_good,sentence_bad\nx,A,a b,b a\ny,B,c,\nz,C,c d,d c\n")
    flags = "--data", tmp_path / "in.csv", "--per-example", tmp_path / "out.csv", "--shots", 1, "--json"
    assert cli("task", model, *flags).json["examples"] == 1
    back = pd.read_csv(tmp_path / "out.csv")
    assert back["input_answer"].tolist() == list("ABC") and back["correct"].isna().tolist() == [True, True, False]
    rows = [{"context": f"q{n}", "choices": ["no", "yes"], "answer": 1} for n in range(8)]
    assert evaluate_task(random_checkpoint(), rows, shots=2, shots_from=rows).examples == 6
    (folder := tmp_path / "set").mkdir()
    train, test = write_rows(folder / "train.jsonl", rows[:2]), write_rows(folder / "test.jsonl", rows[2:])
    found, expected = [], []
    evaluate_task(random_checkpoint(), folder, shots=2, shots_from=folder, on_example=found.append)
    evaluate_task(random_checkpoint(), test, shots=2, shots_from=train, on_example=expected.append)
    assert found == expected and all(example.logprobs for example in found)
    train.rename(folder / "examples.jsonl")
    assert evaluate_task(random_checkpoint(), folder, shots=2, shots_from=folder).examples == 6
    (tmp_path / "own.csv").write_text("context,continuation\na,\nb,c\n")
    assert evaluate_task(random_checkpoint(), tmp_path / "own.csv").examples == 1


@pytest.mark.slow
@pytest.mark.parametrize("job", ["eval", "task"])
def test_memory_does_not_grow_with_the_rows(cli, model, tmp_path, monkeypatch, job):
    monkeypatch.setattr(spans, "TOKENS_PER_GROUP", 64 * 32)
    for module in files, store:
        monkeypatch.setattr(module, "BLOCK", 2**14)

    def peak(count):
        rows = ({"text": "a b", "page": f"{n:2000}"} for n in range(count))
        data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.csv"
        tracemalloc.start()
        cli(job, model, "--data", data, "--per-document" if job == "eval" else "--per-example", out)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(64)
    assert peak(1600)[0] < peak(800)[0] + 800 * 2000 / 2


def test_a_suffix_that_would_merge_is_scored():
    tokenizer = Tokenizer.from_merged([b"ab", b"ac"])
    checkpoint = with_tokenizer(tokenizer)
    for suffix, found in zip("bc", score(checkpoint, [("a", "b d"), ("a", "c d")]), strict=True):
        ids = list(f"a{suffix} d".encode())
        expected = sum(next_logprobs(checkpoint.model, ids[:n])[ids[n]] for n in (1, 2, 3))
        assert found.logprob == pytest.approx(expected, abs=1e-4)


def test_unknown_tokens_win_no_tie_and_give_no_bits_per_byte(tmp_path):
    checkpoint, examples = of_words(), []
    rows = [{"sentence_good": "the otters", "sentence_bad": "the heron"}]
    result = evaluate_task(checkpoint, rows, on_example=examples.append)
    assert result.accuracy == result.accuracy_normalized == 0 and examples[0].chosen is None
    documents = []
    assert perplexity(checkpoint, ["the cat", "the otter"], on_document=documents.append).bits_per_byte is None
    assert [document.bits_per_byte is None for document in documents] == [False, True]
    minillm.save(checkpoint, tmp_path / "words")
    minillm.save(random_checkpoint(), tmp_path / "bytes")
    for text, ranked_by in ("the cat", "bits_per_byte"), ("the otter", None):
        assert minillm.compare([tmp_path / "words", tmp_path / "bytes"], Corpus.from_texts(text)).ranked_by == ranked_by


def test_a_start_token_that_begins_a_text_is_not_doubled():
    assert perplexity(random_checkpoint(), "<|endoftext|>a b") == perplexity(random_checkpoint(), "a b")
    marked, plain = score(random_checkpoint(), [("", "<|endoftext|>a b"), ("", "a b")])
    assert marked == plain


@pytest.mark.parametrize("wrong", [pd.DataFrame({"text": ["a b"]}), {"text": ["a b"]}], ids=["frame", "dict"])
def test_a_table_is_not_read_as_its_column_names(wrong):
    with_a_model = [perplexity, minillm.generate, minillm.predict, score, evaluate_task]
    calls = [lambda x, call=call: call(random_checkpoint(), x) for call in with_a_model]
    calls += [Corpus.from_texts, Corpus.from_rows, Corpus.from_files, lambda x: minillm.TrainConfig(data=x)]
    for call in calls:
        with pytest.raises(UsageError, match="names of its columns|(Give|Pass) strings"):
            call(wrong)


def test_a_path_is_no_text_and_a_column_is():
    for call in perplexity, minillm.generate, minillm.predict, lambda _, x: minillm.tokenize(x, BYTES):
        with pytest.raises(UsageError, match="read_text"):
            call(random_checkpoint(), Path("a.txt"))
    assert perplexity(random_checkpoint(), pd.Series(["a b", "c"])).tokens == 4


def test_pandas_gives_lists_as_arrays_at_any_depth(tmp_path):
    def turn(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}] * 2, "tool_calls": []}

    chats = [{"messages": [turn("user", "a"), turn("assistant", "b")], "history": [["c", "d"], ["e", "f"]]}]
    pd.DataFrame(chats).to_parquet(tmp_path / "chats.parquet")
    rows = pd.read_parquet(tmp_path / "chats.parquet").to_dict("records")
    assert isinstance(rows[0]["messages"][0]["content"], np.ndarray)
    assert Corpus.from_rows(rows).stats.digest == Corpus.from_rows(chats).stats.digest


def test_an_exported_channel_is_told_its_text_field(cli, model, tmp_path):
    messages = [{"id": "1", "content": "hello", "author": {"name": "a"}, "mentions": []}] * 2
    (data := tmp_path / "channel.json").write_text(json.dumps({"channel": {}, "messages": messages}, indent=1))
    assert "--text-field content)" in cli("eval", model, "--data", data, status=2).err
    assert cli("eval", model, "--data", data, "--text-field", "content", "--json").json["tokens"] == 10
