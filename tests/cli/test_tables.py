"""Output files line up with their input, and a written CSV is safe and reads back as the same text."""

import csv
import io
import shutil

import pytest
from helpers import documents, random_checkpoint, read_rows, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm import Corpus, DocumentScore, UsageError, save
from minillm.cli import tables
from minillm.data import files


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(random_checkpoint(layers=1), "model")
    return "model"


@pytest.mark.parametrize("number", ["-0,75", "-1,498.25", "-5%", "+3", "-1 498,25", "-.5e-3", "-$5", "-1'000"])
def test_a_number_is_unchanged(number):
    assert tables.cell(number) == number


@settings(max_examples=300)
@given(st.lists(st.text("a=+-@;,\t\n\"' ", min_size=1).map(lambda text: text + "a"), min_size=1, max_size=3))
def test_text_is_never_a_formula_and_reads_back_unchanged(tmp_path_factory, texts):
    file = tmp_path_factory.mktemp("table") / "a.csv"
    with tables.writer("--per-document", file) as write:
        for text in texts:
            write(DocumentScore(0, "a", None, 1, 1, 1.0, 1.0, 1.0, 1.0, {"n": 1, "text": text}))
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(file.read_text("utf-8-sig")), delimiter=separator)
        assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)
    assert documents(Corpus.from_files(file)) == texts


def test_an_apostrophe_in_a_users_own_table_is_text(tmp_path):
    (tmp_path / "a.csv").write_text("text\n'-ing\n")
    assert documents(Corpus.from_files(tmp_path / "a.csv")) == ["'-ing"]


def test_each_input_row_and_column_has_its_place(cli, model, tmp_path):
    (tmp_path / "one.csv").write_text("text\nkala\n\ntext\nsum\n\n\n")
    cli("eval", model, "--data", "one.csv", "--per-document", "one.jsonl")
    assert [row["tokens"] for row in read_rows(tmp_path / "one.jsonl")] == [4, 0, 4, 3]
    (tmp_path / "two.csv").write_text("a,a,a 2,text\n1,2,3,kala\n")
    cli("eval", model, "--data", "two.csv", "--per-document", "two.jsonl")
    assert [*read_rows(tmp_path / "two.jsonl")[0].values()][:4] == ["1", "2", "3", "kala"]
    (tmp_path / "prompts.txt").write_text("a \n\nb\n\n")
    result = cli("generate", model, "--prompts", "prompts.txt", "--max-new-tokens", 0, "--json").json
    assert [x["prompt"] for x in result["completions"]] == ["a ", "", "b"]


def test_invisible_characters_are_ignored_in_texts_and_kept_in_prompts(tmp_path):
    (tmp_path / "a.txt").write_text("kala \t\n\ufeffkala\nkala\xa0\n", "utf-8")
    assert documents(Corpus.from_files(tmp_path / "a.txt", lines=True)) == ["kala"] * 3
    (tmp_path / "a.csv").write_text("prompt,completion\na , b \n")
    assert [(x.prompt, *x.blocks) for x in Corpus.from_files(tmp_path / "a.csv").documents()] == [("a ", " b ")]


@pytest.mark.parametrize("lines", [False, True])
def test_a_fasta_record_is_one_example(tmp_path, lines):
    (tmp_path / "a.faa").write_text(">one protein\nMKV\nLAA\n\n>two\nGID")
    assert documents(Corpus.from_files(tmp_path / "a.faa", lines=lines)) == ["MKVLAA", "GID"]


def test_a_line_past_the_limit_is_rejected(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100)
    (tmp_path / "a.txt").write_text("a b" * 40)
    assert "100 characters" in cli("generate", model, "--prompts", "a.txt", status=2).err
    with pytest.raises(UsageError, match="line 1.*100 characters"):
        documents(Corpus.from_files(tmp_path / "a.txt", lines=True))


def test_an_input_behind_a_link_is_not_overwritten(cli, model, tmp_path):
    before = write_rows(tmp_path / "a.jsonl", [{"context": "a", "continuation": "b"}]).read_text()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link.jsonl").symlink_to(tmp_path / "a.jsonl")
    assert "overwrite" in cli("task", model, "--data", "data", "--per-example", "a.jsonl", status=2).err
    assert (tmp_path / "a.jsonl").read_text() == before


def test_a_run_folder_may_be_named_like_a_tokenizer(cli, model, trained, prose):
    for name in "gpt2", "bytes":
        shutil.copytree(trained, name)
    cli("plot", "runs", "gpt2", "bytes", "--log-x", "--out", "a.svg")
    with open("a.svg", encoding="utf-8") as picture:
        assert "nats per token" in picture.read()
    assert cli("compare", "gpt2", "bytes", "--data", prose, "--json").json["ranked_by"] == "loss"
