"""Data sets as they are downloaded."""

import bz2
import json
import lzma

import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import documents

from minillm import Corpus, UsageError
from minillm.text import files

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
