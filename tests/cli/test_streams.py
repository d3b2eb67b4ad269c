"""What commands take from a pipe, and what they leave in files."""

import io
from xml.etree import ElementTree

from helpers import random_checkpoint

from minillm import save
from minillm.system import disk


def test_piped_text_is_the_prompt(cli, tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "model")
    command = "generate", tmp_path / "model", "--max-new-tokens", 0, "--json"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("a\r\ncafé\r\n".encode("utf-8-sig"))))
    assert cli(*command).json["completions"][0]["prompt"] == "a\ncafé"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café".encode("cp1252"))))
    assert "not UTF-8" in cli(*command, status=2).err


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    with disk.new_file(file := tmp_path / "rows.jsonl") as first:
        first.write_text("first")
        with disk.new_file(file) as second:
            second.write_text("second")
        assert file.read_text() == "second"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_no_output_lands_among_the_data_even_of_a_split_that_is_not_scored(cli, tmp_path):
    for name in "train.txt", "test.txt", "a.svg":
        (tmp_path / name).write_text("text")
    for data in tmp_path, tmp_path / "a.svg":
        command = "compare", "run", "--checkpoints", "--data", data, "--out", tmp_path / "a.svg"
        assert "the data" in cli(*command, status=2).err
    command = "eval", "run", "--data", *tmp_path.glob("*.txt"), "--per-token", tmp_path / "train.txt"
    assert "overwrite the data" in cli(*command, status=2).err


def test_a_picture_of_characters_that_xml_forbids_is_valid(cli, tmp_path):
    save(random_checkpoint(), tmp_path / "model")
    cli("plot", "temperature", tmp_path / "model", "--prompt", "a\ufffe\uffff", "--out", tmp_path / "a.svg")
    ElementTree.parse(tmp_path / "a.svg")
