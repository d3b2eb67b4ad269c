"""What the command does to its own process."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from helpers import finish, wait_for

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or permissions")


def python(code, *arguments):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **pipes)


def test_a_compiled_program_that_was_cut_short_is_replaced_without_a_word(tmp_path):
    code = """
import jax, pathlib, sys
from minillm.cli import runtime
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
with runtime.remove_broken_cache_entries():
    for cut in True, False:
        jax.clear_caches()
        jax.jit(jax.numpy.tanh)(1.0)
        [file] = pathlib.Path(sys.argv[1]).glob("jit_tanh-*-cache")
        print(file.stat().st_size > 99)
        file.write_bytes(file.read_bytes()[:99] if cut else b"")
"""
    assert finish(python(code, tmp_path)) == ("True\nTrue\n", "")


@posix
def test_ctrl_c_is_answered_while_compiling_and_a_second_leaves_at_once():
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


def test_a_ctrl_c_that_lands_in_the_garbage_collector_still_stops():
    code = """
import gc, signal, sys, time
from minillm.cli import commands, main
def collect(args):
    gc.callbacks.append(lambda phase, info: gc.callbacks.clear() or signal.raise_signal(signal.SIGINT))
    gc.collect()
    for _ in range(600):
        time.sleep(0.05)
commands.COMMANDS["train"] = collect
sys.exit(main.main(["train"]))
"""
    assert "Traceback" not in finish(python(code), 130)[1]
