"""Data sets as they are downloaded."""

import bz2
import json
import lzma

import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import documents, write_rows

from minillm import Corpus, TrainConfig, UsageError
from minillm.data import files
from minillm.training.validation_split import Texts

ROWS = [{"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize("block", [7, files.BLOCK])
@pytest.mark.parametrize(("ending", "module"), [("xz", lzma), ("bz2", bz2)])
def test_streams_after_padding_are_read_and_a_damaged_one_is_refused(tmp_path, monkeypatch, ending, module, block):
    monkeypatch.setattr(files, "BLOCK", block)
    first, second = module.compress(b"one " * 99), module.compress(b"two")
    (file := tmp_path / f"a.txt.{ending}").write_bytes(first + bytes(16) + second + bytes(4))
    assert documents(Corpus.from_files(file)) == ["one " * 99 + "two"]
    file.write_bytes(first + b"?" + second[1:])
    with pytest.raises(UsageError, match="damaged"):
        documents(Corpus.from_files(file))


def write_arrow(path, rows, new=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(rows)
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def test_rows_are_read_under_the_names_that_people_give_them(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS, indent=1))
    for name in "b.parquet.gzip", "c.PQ", "d.parquet.gz":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name, compression="gzip")
    write_arrow(tmp_path / "e.arrow", ROWS)
    write_arrow(tmp_path / "f.arrow", ROWS, pyarrow.ipc.new_file)
    assert documents(Corpus.from_files(tmp_path)) == ["one", "two"] * 6


def test_a_saved_data_set_gives_its_rows_and_none_of_its_metadata(tmp_path):
    for name in "data-00000-of-00001.arrow", "cache-0123.arrow":
        write_arrow(tmp_path / name, ROWS)
    for name in "state.json", "dataset_info.json", "README.md":
        (tmp_path / name).write_text('{"citation": ""}')
    assert documents(Corpus.from_files(tmp_path)) == ["one", "two"]


@pytest.mark.compare
def test_what_datasets_itself_saves_is_read(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"text": name}] * 2) for name in ("train", "validation", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert list(map(documents, Texts(TrainConfig(data=tmp_path)).split(None, None)[:2])) == [
        ["train"] * 2,
        ["validation"] * 2,
    ]


@pytest.mark.parametrize(("aside", "answer"), [("input", "output"), ("context", "response")])
@pytest.mark.parametrize("name", ["a.jsonl", "a.arrow"])
def test_alpacas_and_dollys_rows_are_pairs(tmp_path, aside, answer, name):
    rows = [{"Instruction": "Greet.", aside: "", answer: "Hi"}, {"Instruction": "Shout.", aside: "no", answer: "NO"}]
    (write_rows if name == "a.jsonl" else write_arrow)(tmp_path / name, rows)
    for fields in {}, dict(prompt_field="instruction", text_field=answer):
        pairs = [(x.document.prompt, x.text) for x in Corpus.from_files(tmp_path / name, **fields).pieces()]
        assert pairs == [("Greet.\n\n", "Hi"), ("Shout.\n\nno\n\n", "NO")]


def test_an_arrow_file_is_read_by_its_footer(tmp_path):
    """polars leaves out the mark with which a stream's schema begins."""
    write_arrow(file := tmp_path / "a.arrow", ROWS, pyarrow.ipc.new_file)
    file.write_bytes(file.read_bytes().replace(b"\xff" * 4, b"\x04\0\0\0", 1))
    assert documents(Corpus.from_files(file)) == ["one", "two"]


def test_a_document_in_both_of_a_data_sets_splits_only_validates(tmp_path):
    for name, texts in ("train", "abca"), ("validation", "ad"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts])
    assert list(map(documents, Texts(TrainConfig(data=tmp_path)).split(None, None)[:2])) == [["b", "c"], ["a", "d"]]
