"""No write destroys anything, under any system's rules."""

import builtins
import errno
import io
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from helpers import PROSE, SMALL, flags, random_checkpoint

from minillm import load, save
from minillm.storage import runs

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or permissions")


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_output_lands_on_an_input_or_on_a_runs_files(cli, copy, tmp_path):
    (text := tmp_path / "a.jsonl").write_text('{"text": "a b", "context": "a", "continuation": "b"}')
    os.link(text, tmp_path / "linked.jsonl")
    cli("export", *(save(random_checkpoint(), tmp_path / "saved") or [tmp_path / "saved"]), "--out", tmp_path / "hf")
    (tmp_path / "a.GGUF").write_bytes(b"GGUF")
    (tmp_path / "texts").mkdir()
    shutil.copy(text, tmp_path / "texts")
    before, last = snapshot(tmp_path), runs.step_folder(copy, 300)
    targets = [last / runs.WEIGHTS, copy / runs.METRICS, copy / "step-000999/x", tmp_path / "saved" / runs.HEADER]
    for target in *targets, *(tmp_path / x for x in ("linked.jsonl", "hf/config.json", "hf/tokenizer.json", "a.GGUF")):
        for command, flag in ("eval", "--per-token"), ("eval", "--per-document"), ("task", "--per-example"):
            assert flag in cli(command, copy, "--data", text, flag, target, status=2).err
    for command, flag in ("eval", "--per-token"), ("task", "--per-example"):
        inside = "--data", tmp_path / "texts", flag, tmp_path / "texts/new/rows.jsonl"
        assert "part of the data" in cli(command, copy, *inside, status=2).err
    for command in ("plot", "positions"), ("export", tmp_path / "saved"), ("train",):
        assert "is among the files" in cli(*command, "--out", last / "new.png", status=2).err
    assert snapshot(tmp_path) == before


def test_exporting_into_the_working_folder_fills_it(cli, tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "saved")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    cli("export", tmp_path / "saved", "--out", ".")
    assert "config.json" in os.listdir(".") and Path.cwd().samefile(tmp_path / "here")
    assert "already exists" in cli("export", tmp_path / "saved", "--out", ".", status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_name_that_is_not_utf8_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := Path(os.fsdecode(b"caf\xe9"))).mkdir()
    (data / "a.txt").write_text(PROSE, "utf-8")
    assert "caf\\udce9" in cli("train", *flags(data=data, **SMALL)).out
    [run] = Path("checkpoints").iterdir()
    for command in ("compare", run), ("plot", "runs", run, "--out", "a.svg"), ("export", run, "--out", data / "hf"):
        cli(*command)
    assert load(data / "hf").model.config.width == 16


@posix
def test_a_run_saves_and_resumes_under_the_rules_of_windows(cli, prose, tmp_path, monkeypatch):
    import fcntl

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        assert stat.S_ISREG(os.fstat(descriptor).st_mode)

    def text_open(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, real=io.open, **more):
        if "b" not in mode and "r" not in mode and newline is None:
            newline = "\r\n"
        return real(file, mode, buffering, encoding, errors, newline, *rest, **more)

    def rename(source, target, real=os.rename):
        if os.path.exists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
        real(source, target)

    for owner, name, stand_in in (
        (os, "fsync", fsync),
        (os, "rename", rename),
        (io, "open", text_open),
        (builtins, "open", text_open),
    ):
        monkeypatch.setattr(owner, name, stand_in)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    for name in "run", "hf":
        (tmp_path / name).mkdir()
        (tmp_path / name / ".DS_Store").touch()
    command = "train", *flags(data=prose, out=tmp_path / "run", **SMALL), "--json"
    cli(*command, "--pause-at", 7)
    assert cli(*command).json["resumed_from"] == 7
    cli("export", tmp_path / "run", "--out", tmp_path / "hf")
    cli("eval", tmp_path / "hf", "--data", prose, "--per-token", tmp_path / "tokens.jsonl")
    assert not [
        path for path, content in snapshot(tmp_path).items() if b"\r\n" in content and path.suffix != ".safetensors"
    ]
