"""Data sets as they are downloaded."""

import bz2
import json
import lzma

import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import documents, write_rows

from minillm import Corpus, TrainConfig, UsageError
from minillm.text import files
from minillm.training.data import open_corpora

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


@pytest.fixture
def notes(caplog):
    caplog.set_level("INFO", "minillm")
    return caplog


@pytest.mark.parametrize("layout", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/part.jsonl", "tales.{}.jsonl"])
@pytest.mark.parametrize("held_out", ["validation", "valid"])
def test_a_folder_trains_on_train_and_validates_on_validation(tmp_path, notes, layout, held_out):
    for split in "train", held_out, "test":
        (file := tmp_path / layout.format(split)).parent.mkdir(exist_ok=True)
        write_rows(file, [{"text": split}])
    (tmp_path / "README.md").write_text("A data set")
    for val_data in (), tmp_path:
        corpora = open_corpora(TrainConfig(data=tmp_path, val_data=val_data))
        assert list(map(documents, corpora)) == [["train"], [held_out]]
    assert f"leaving out {layout.format('test')}" in notes.text and "README.md" in notes.text
    assert documents(open_corpora(TrainConfig(data=tmp_path, val_data=file))[1]) == ["test"]
    assert len(documents(Corpus.from_files(tmp_path))) == 3 and "all are read" in notes.text


def test_a_folder_of_code_has_no_splits(tmp_path):
    for name in "README.md", "test.txt", "train.py":
        (tmp_path / name).write_text(name * 9)
    assert len(open_corpora(TrainConfig(data=tmp_path))[0].files) == 3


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
    assert list(map(documents, open_corpora(TrainConfig(data=tmp_path)))) == [["train"] * 2, ["validation"] * 2]


@pytest.mark.parametrize(("aside", "answer"), [("input", "output"), ("context", "response")])
@pytest.mark.parametrize("name", ["a.jsonl", "a.arrow"])
def test_alpacas_and_dollys_rows_are_pairs(tmp_path, notes, aside, answer, name):
    rows = [{"instruction": "Greet.", aside: "", answer: "Hi"}, {"instruction": "Shout.", aside: "no", answer: "NO"}]
    (write_rows if name == "a.jsonl" else write_arrow)(tmp_path / name, rows)

    def pairs(**fields):
        return [(x.document.prompt, x.text) for x in Corpus.from_files(tmp_path / name, **fields).pieces()]

    assert pairs() == [("Greet.\n\n", "Hi"), ("Shout.\n\nno\n\n", "NO")]
    assert f"{{instruction}}\\n\\n{{{aside}}}" in notes.text and "unread" not in notes.text
    assert pairs(prompt_field="instruction", text_field=answer) == [("Greet.", "Hi"), ("Shout.", "NO")]
    assert f"{aside!r}, which goes unread" in notes.text
