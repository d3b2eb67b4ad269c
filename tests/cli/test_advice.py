"""Each test follows the advice of an error message, and checks the result."""

import re
import shlex
import shutil
import subprocess

import pytest
from helpers import SMALL, flags, random_checkpoint, write_rows

from minillm import save


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(random_checkpoint(layers=1), "model")
    return "model"


def advice(message, pattern):
    return shlex.split(re.search(pattern, message)[0])


@pytest.mark.parametrize("name", ["words.tsv", "words"])
def test_a_table_without_a_header_gets_column_numbers(cli, model, tmp_path, name):
    (tmp_path / name).write_text("nape\tN A P E\nsum\tS U M\n")
    error = cli("eval", model, "--data", name, status=2).err
    assert "field nape" not in error and "name" in error
    numbers = advice(error, r"--prompt-field \d --text-field \d")
    assert cli("eval", model, "--data", name, *numbers, "--json").json["bytes"] == len("N A P ES U M")


@pytest.mark.parametrize(("name", "text"), [("a.csv", "kala\nbora\n"), ("a.smi", "CCCC ethanol\nCCCO other\n")])
def test_the_first_line_is_kept_and_a_name_column_is_not_text(cli, model, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    number = advice(cli("eval", model, "--data", name, status=2).err, r"--text-field 1")
    assert cli("eval", model, "--data", name, *number, "--json").json["bytes"] == 8


def test_field_names_are_quoted_and_separated_by_spaces(cli, model, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"tags": "PST", "the lemma": "go", "its form": "went"}])
    named = advice(cli("eval", model, "--data", data, status=2).err, r"--prompt-field '.*")
    assert cli("eval", model, "--data", data, *named, "--json").json["bytes"] == 4
    command = "eval", model, "--data", data, "--text-field", "its form"
    spaced = advice(cli(*command, "--prompt-field", "the lemma,tags", status=2).err, r"--prompt-field '.*")
    assert cli(*command, *spaced, "--json").json["bytes"] == 4


@pytest.mark.skipif(not shutil.which("paste"), reason="needs a POSIX shell")
@pytest.mark.parametrize("names", [("test.src", "test.tgt"), ("src-test.txt", "tgt-test.txt")])
def test_line_aligned_files_are_pasted_into_a_table(cli, model, tmp_path, names):
    (tmp_path / "my data").mkdir()
    for name, text in zip(names, ["a\nb\n", "cd\nef\n"], strict=True):
        (tmp_path / "my data" / name).write_text(text)
    error = cli("eval", model, "--data", "my data", "--lines", status=2).err
    subprocess.run(re.search("`(.*)`", error)[1], shell=True, check=True)
    assert (
        cli("eval", model, *advice(error, r"--data \S+ --prompt-field 1 --text-field 2"), "--json").json["bytes"] == 4
    )


def test_prompts_take_an_encoding(cli, model, tmp_path):
    (tmp_path / "a.txt").write_text("café\n", "cp1252")
    command = "generate", model, "--prompts", "a.txt", "--max-new-tokens", 0, "--json"
    assert "--encoding" in cli(*command, status=2).err
    assert cli(*command, "--encoding", "cp1252").json["completions"][0]["prompt"] == "café"


def test_a_file_inside_another_source_is_weighted_by_putting_it_first(cli, model, tmp_path, prose):
    (tmp_path / "chap").mkdir()
    for name in "ab":
        (tmp_path / f"chap/{name}.txt").write_text(name * 99)
    command = "train", *flags(**SMALL | {"steps": 3}, val_data=prose, out="run"), "--json", "--data"
    assert "earlier source" in cli(*command, "chap", "chap/a.txt", "--weights", 1, 5, status=2).err
    epochs = cli(*command, "chap/a.txt", "chap", "--weights", 5, 1).json["source_epochs"]
    assert epochs["chap/a.txt"] == 5 * epochs["chap"]
