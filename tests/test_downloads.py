"""Data sets as they are downloaded."""

import bz2
import json
import lzma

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
