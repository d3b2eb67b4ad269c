"""Nothing is silently wrong, and nothing is destroyed."""

import builtins
import errno
import hashlib
import http.server
import io
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import PROSE, SMALL, finish, flags, random_checkpoint, wait_for

from minillm import Corpus, UsageError, load, predict, save
from minillm.decoding.loop import prefill
from minillm.storage import runs
from minillm.system.hub import fetch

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
        assert "land on the files" in cli(*command, "--out", last / "new.png", status=2).err
    assert snapshot(tmp_path) == before


def test_exporting_into_the_working_folder_fills_it(cli, tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "saved")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    cli("export", tmp_path / "saved", "--out", ".")
    assert "config.json" in os.listdir(".") and Path.cwd().samefile(tmp_path / "here")
    assert "already exists" in cli("export", tmp_path / "saved", "--out", ".", status=2).err


def test_the_best_checkpoint_that_survives_takes_a_lost_ones_place(cli, tmp_path):
    text, run = tmp_path / "a.txt", tmp_path / "run"
    text.write_text("abc cab " * 450 + bytes(range(48, 88)).decode() * 10)  # learning the start harms the end
    command = "train", *flags(data=text, out=run, learning_rate=0.1, **SMALL), "--json"
    best = cli(*command, "--pause-at", 16).json["best_step"]
    assert best < 16
    shutil.rmtree(runs.step_folder(run, best))
    assert "The best that survives is step" in cli("generate", run, "--max-new-tokens", 1).err
    result = cli(*command)
    assert "The best that survives" in result.err and load(run).step == result.json["best_step"] != best


def test_strays_in_a_run_are_passed_over_and_left_alone(cli, prose, tmp_path):
    command = "train", *flags(data=prose, out=tmp_path, **SMALL), "--json"
    cli(*command, "--pause-at", 7)
    (tmp_path / "step-30").mkdir()
    foreign = '{"note": "mine"}\n[1]\n{"step": "last", "loss": 1}\n{"step": 2}\n'
    with (tmp_path / runs.METRICS).open("a") as file:
        file.write(foreign)
    assert cli(*command).json["resumed_from"] == 7
    cli("plot", "runs", tmp_path, "--out", tmp_path / "curves.png")
    assert [row["step"] for row in runs.read_metrics(tmp_path)] == list(range(1, 21))
    assert foreign in (tmp_path / runs.METRICS).read_text() and (tmp_path / "step-30").is_dir()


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


def test_an_unreadable_subfolder_is_skipped_and_counted(tmp_path, monkeypatch, caplog):
    def scandir(path, real=os.scandir):  # as root, no permission would stop us
        if Path(path).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    (tmp_path / "locked").mkdir()
    (tmp_path / "a.txt").write_text("text")
    monkeypatch.setattr(os, "scandir", scandir)
    with caplog.at_level("INFO", "minillm"):
        assert Corpus.from_files(tmp_path).survey.characters == 4
    assert "1 unreadable (such as locked)" in caplog.text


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


def python(code, *arguments):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **pipes)


def test_a_compiled_program_that_was_cut_short_is_replaced_without_a_word(tmp_path):
    code = """
import jax, pathlib, sys
from minillm.cli import runtime
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
with runtime.mending_the_cache():
    for cut in True, False:
        jax.clear_caches()
        jax.jit(jax.numpy.tanh)(1.0)
        [file] = pathlib.Path(sys.argv[1]).glob("jit_tanh-*-cache")
        print(file.stat().st_size > 99)
        file.write_bytes(file.read_bytes()[:99] if cut else b"")
"""
    assert finish(python(code, tmp_path)) == ("True\nTrue\n", "")


@posix
def test_ctrl_c_is_answered_while_compiling_and_a_second_leaves_at_once(copy):
    code = """
import hashlib, sys
from minillm.cli import commands, main
def endless_call(args):  # like the compiler, it never returns to Python
    print("compiling", file=sys.stderr, flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2 * 10**8)
commands.COMMANDS["train"] = endless_call
main.main(["train"])
"""
    process = python(code)
    try:
        wait_for(process, "compiling")
        threading.Event().wait(0.3)
        process.send_signal(signal.SIGINT)
        wait_for(process, "Ctrl-C again")
        threading.Event().wait(0.3)
        process.send_signal(signal.SIGINT)
    finally:
        finish(process, 130)


def test_predict_takes_a_very_long_prompt():
    checkpoint = random_checkpoint(context=65536, layers=1, width=4, heads=2)
    assert len(predict(checkpoint, "ab" * 1500).candidates) == 10
    longest = prefill.lower(checkpoint.model, np.zeros((1, 65536), np.int32), 65536).compile()
    assert longest.memory_analysis().temp_size_in_bytes < 2**30  # all its scores would take 32 times that


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a mock hub on loopback. With `down` among them it drops connections, and with `gated` it refuses."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "down" in files:
                return b""
            content, code = files.get(self.path.rsplit("/", 1)[1]), "GatedRepo" if "gated" in files else "EntryNotFound"
            self.send_response(401 if "gated" in files else 200 if content else 404)
            headers = {
                "X-Repo-Commit": hashlib.sha1(repr(files).encode()).hexdigest(),
                "Content-Length": len(content or b""),
            }
            headers |= {"ETag": hashlib.sha1(content).hexdigest()} if content else {"X-Error-Code": code}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = dict(ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "hub"))
        for name, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True)).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield files
        server.shutdown()


def test_hub_files_refresh_appear_and_stay_when_it_is_out_of_reach(hub):
    hub["a.json"] = b"1"
    assert (fetch("me/model", "a.json").read_bytes(), fetch("me/model", "b.json")) == (b"1", None)
    hub |= {"a.json": b"2", "b.json": b"3"}
    assert [json.loads(fetch("me/model", name).read_bytes()) for name in ("b.json", "a.json")] == [3, 2]
    assert fetch("me/model", "c.json", optional=True) is None
    hub["down"] = True
    assert (fetch("me/model", "a.json").read_bytes(), fetch("me/model", "c.json", optional=True)) == (b"2", None)


def test_a_gated_model_says_how_to_log_in(hub):
    hub["gated"] = True
    with pytest.raises(UsageError, match="gated.*hf auth login"):
        load("me/closed")
