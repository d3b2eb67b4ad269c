import codecs
import errno
import json
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet
import pytest
import regex
from helpers import BYTES, PROSE, documents
from hypothesis import given
from hypothesis import strategies as st

from minillm import Corpus, UsageError
from minillm.data import corpus, files
from minillm.data.batches import Batches
from minillm.data.store import TokenStore
from minillm.legacy.splits import split_off_the_tail
from minillm.system.progress import quiet
from minillm.tokenization.tokenizer import END_OF_TEXT, WORDS, Tokenizer, merge, recover_merges, train_bpe

BPE = train_bpe([PROSE, "a    b\n\n\nc it's  \n d"], 330)
AWKWARD = st.lists(st.sampled_from([*" \n\t\xa0\x1ca'sé1.🙂", "  ", "the", END_OF_TEXT]), max_size=40).map("".join)


@given(st.text() | AWKWARD)
def test_any_text_round_trips(text):
    assert BYTES.decode(BYTES.encode(text)) == BPE.decode(BPE.encode(text)) == text


@pytest.mark.parametrize("ending", ["", "a", END_OF_TEXT, "\x1c"])
def test_long_white_space_round_trips_with_the_same_tokens(ending):
    assert BPE.decode(BPE.encode(" " * 10**6 + ending)) == " " * 10**6 + ending
    short_enough = " " * 20_000 + ending
    assert BPE.encode(short_enough) == BPE._encoding.encode(short_enough, allowed_special="all")


@given(st.text("ab c", max_size=60))
def test_bpe_equals_recounting_after_every_merge(text):
    words, merged = [[bytes([byte]) for byte in word.encode()] for word in regex.findall(WORDS, text)], []
    while len(merged) < 8 and (counts := Counter(pair for word in words for pair in pairwise(word))):
        merged.append(min(counts, key=lambda pair: (-counts[pair], pair)))
        words = [merge(word, merged[-1]) for word in words]
    assert recover_merges(train_bpe([text], 257 + 8)) == merged


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("codec", "mark", "option"),
    [("utf-8", b"", None), ("utf-8-sig", b"", None), ("utf-16-be", codecs.BOM_UTF16_BE, None), ("cp850", b"", "cp850")],
)
def test_encodings_and_line_ends_read_alike(tmp_path, monkeypatch, codec, mark, option, newline):
    monkeypatch.setattr(files, "BLOCK", 5)  # so that characters and CRLFs straddle blocks
    text = "déjà\nvu\n\ncafé\n"
    rows = json.dumps({"text": text.replace("\n", newline)}, ensure_ascii=False) + "\n\n"
    for name, content in ("a.txt", text), ("b.JSONL", rows):
        (tmp_path / name).write_bytes(mark + content.replace("\n", newline).encode(codec))
    assert documents(Corpus.from_files(tmp_path, encoding=option)) == [text, text]


def test_folders_skip_and_count_what_is_not_text(tmp_path, caplog):
    contents = {
        "b.md": "two",
        "a/x.py": "one",
        ".git/x": "no",
        "c.png": "\0",
        "d": "",
        "e.pdf": "%PDF-1.4",
        "r/run.json": "{}",
    }
    for name, content in (contents | {"r/metrics.jsonl": "{}"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with caplog.at_level("INFO", "minillm"):
        assert documents(Corpus.from_files(tmp_path)) == ["one", "two"]
    assert all(words in caplog.text for words in ("Skipped 5", "1 hidden", "2 binary", "1 empty", "1 run folder"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "does not exist"),
        ("a.txt", codecs.BOM_UTF8, "is empty"),
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9 ", "line 3: byte 0xe9.*--encoding"),
        ("a.txt", "text".encode("utf-16-le"), "line 1.*UTF-16.*--encoding"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1.*'body'.*--text-field"),
        ("a.jsonl", b'{"text": 7}', "line 1.*not a string"),
        ("a.jsonl", b'["a"]', "line 1.*not an object"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1.*unpaired surrogate"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.parquet", b"text", "not a valid Parquet file"),
        pytest.param(
            "a.jsonl",
            b'{"text": "%s"}' % (b"x" * (2**24 + 1)),
            "line 1: a row is longer than the limit of",
            id="long row",
        ),
        pytest.param("a.txt", b"x" * (2**24 + 1), "without a word break", id="long word"),
    ],
)
def test_a_bad_file_is_named_with_its_place(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        _ = Corpus.from_files(tmp_path / name).stats


def test_parquet_rows_are_documents_and_wikitext_is_one(tmp_path, monkeypatch):
    rows, path, asked = ["", " = Title = \n", "", " Words . \n"], tmp_path / "rows.parquet", []
    pyarrow.parquet.write_table(pyarrow.table({"text": rows, "other": list("abcd")}), path)
    assert documents(Corpus.from_files(path, text_field="other")) == list("abcd")
    with pytest.raises(UsageError, match="row 1: no field 'body'.*other"):
        documents(Corpus.from_files(path, text_field="body"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names, **_: asked.append(names) or str(path))
    assert documents(Corpus.from_files("wikitext-2:test")) == ["\n\n = Title = \n\n\n\n\n Words . \n"]
    assert asked == [("Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet")]


@given(st.lists(AWKWARD, min_size=1, max_size=4).filter(any), st.integers(1, 9))
def test_the_store_holds_whole_documents_tokens_wherever_pieces_end(texts, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "BLOCK", block)
        with TokenStore.temporary(Corpus.from_texts(texts), BPE, quiet) as store:
            extents = list(store.documents())
            stored = [store.tokens(extent.begin, extent.end - extent.begin).tolist() for extent in extents]
    assert stored == [[BPE.end_of_text, *BPE.encode(text)] for text in texts]
    assert [extent.words for extent in extents] == [len(text.replace(END_OF_TEXT, " ").split()) for text in texts]
    assert [extent.bytes for extent in extents] == [len(text.replace(END_OF_TEXT, "").encode()) for text in texts]


@given(st.lists(st.text("ab \n", max_size=30), max_size=8, unique=True).filter(lambda texts: len("".join(texts)) >= 10))
def test_an_older_runs_tail_is_exactly_what_training_lacks(texts):
    training, held_out = ("".join(documents(part)) for part in split_off_the_tail(Corpus.from_texts(texts), 10**6))
    assert training + held_out == "".join(texts)
    assert len(held_out) == len("".join(texts)) // 10


def test_the_bpe_sample_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(corpus, "BPE_SAMPLE", 1000)
    sample = "".join(Corpus.from_texts(["a" * 50] * 1000 + ["b" * 50_000]).sample())
    assert 400 < sample.count("a") < 600
    assert len(sample) <= 1001


def test_the_embedded_corpus_repeats_no_paragraph():
    paragraphs = documents(Corpus.embedded())[0].split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_large_ids_survive():
    tokenizer = Tokenizer.from_merged([*(b"\xff%d" % number for number in range(70_000)), b"ab"])
    store = TokenStore.cached(Corpus.from_texts(["ab"]), tokenizer, quiet)
    assert store.tokens(np.array(0), 2).tolist() == [70_257, 70_256]


def test_a_store_is_reused_only_if_finished_and_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))

    def builds(text, tokenizer=BYTES):
        reports = []
        store = TokenStore.cached(Corpus.from_texts([text]), tokenizer, reports.append)
        assert tokenizer.decode(store.tokens(np.array(1), len(store) - 1)) == text
        return bool(reports)

    with pytest.raises(ZeroDivisionError):
        TokenStore.cached(Corpus.from_texts(["a cat"]), BYTES, lambda _: 1 / 0)
    assert [builds("a cat"), builds("a cat"), builds("a bat"), builds("a cat", BPE)] == [True, False, True, True]
    for tokens in tmp_path.glob("tokens/*/tokens"):
        tokens.write_bytes(bytes(tokens.stat().st_size))
    assert builds("a cat")


def test_a_file_that_changes_while_it_is_read_leaves_no_tokens_under_its_old_name(tmp_path):
    (file := tmp_path / "a.txt").write_text("the first text")
    surveyed = Corpus.from_files(file)
    assert surveyed.stats.characters == 14
    file.write_text("the other text")
    with pytest.raises(UsageError, match="a.txt changed while"):
        TokenStore.cached(surveyed, BYTES, quiet)
    file.write_text("the first text")
    assert BYTES.decode(TokenStore.cached(Corpus.from_files(file), BYTES, quiet).tokens(1, 14)) == "the first text"


@given(st.integers(1, 60), st.integers(0, 100))
def test_an_epoch_visits_each_window_once(context, seed):
    store = TokenStore.cached(Corpus.from_texts(["".join(map(chr, range(127)))]), BYTES, quiet)
    windows = max(1, 128 // context - 1)
    rows = (store.at(Batches(store, context, windows, seed).at(0)[0]) + 1) % 257  # each token's index in the store
    assert (np.diff(rows) == 1).all()
    assert (np.diff(np.sort(rows[:, 0])) == context).all()


def test_utf16_without_a_byte_order_is_explained(tmp_path):
    (tmp_path / "a.txt").write_text("text", "utf-16-le")
    with pytest.raises(UsageError, match="a.txt.*utf-16-le"):
        documents(Corpus.from_files(tmp_path, encoding="utf-16"))


def test_an_unreadable_subfolder_is_skipped_and_counted(tmp_path, monkeypatch, caplog):
    def scandir(path, real=os.scandir):  # as root, no permission would stop us
        if Path(path).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    (tmp_path / "locked").mkdir()
    (tmp_path / "a.txt").write_text("text")
    monkeypatch.setattr(os, "scandir", scandir)
    with caplog.at_level("INFO", "minillm"):
        assert Corpus.from_files(tmp_path).stats.characters == 4
    assert "1 unreadable (such as locked)" in caplog.text


def test_decode_takes_arrays_and_single_ids():
    for ids in [97, 98], iter([97, 98]), np.array([97, 98]), jnp.array([97, 98]), list(jnp.array([97, 98])):
        assert BYTES.decode(ids) == "ab"
    assert BYTES.decode(jnp.arange(98).argmax()) == BYTES.decode(np.int32(97)) == BYTES.decode(97) == "a"
    assert BYTES.decode([]) == "" and BYTES.decode(np.array([[97, 98]])) == "ab"
    for ids in 257, -1, [[97], [98]]:
        with pytest.raises(UsageError, match="one text's ids"):
            BYTES.decode(ids)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_stored_tokens_are_the_users_alone_and_a_full_cache_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    (tmp_path / "tokens").mkdir(0o755)
    TokenStore.cached(Corpus.from_texts("a"), BYTES, quiet)
    assert (tmp_path / "tokens").stat().st_mode & 0o777 == 0o700

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(TokenStore, "_build", full)
    with pytest.raises(UsageError, match=f"{tmp_path}.*No space.*MINILLM_CACHE"):
        TokenStore.cached(Corpus.from_texts("b"), BYTES, quiet)
