import json
import os
import signal
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

# Set before JAX loads. Workers and subprocesses inherit these, and so share what one of them has compiled.
if "MINILLM_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["MINILLM_TEST_CACHE"] = _cache.name
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [Path(__file__).parents[1], Path(__file__).parent]))
os.environ["MINILLM_CACHE"] = os.environ["MINILLM_TEST_CACHE"]
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(os.environ["MINILLM_CACHE"], "compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # the models are tiny, so compiling is what takes time
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU
if version("jaxlib").startswith("0.10."):  # its older code generator compiles sooner; later versions refuse the flag
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it, and its children

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process. `result.json` is its parsed output if it asked for --json."""
    from minillm.cli.main import main

    monkeypatch.setattr("sys.stdin", None)  # nothing is piped

    def run(*arguments, status=0):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == status, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in arguments and not code else None)

    return run


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    from helpers import PROSE

    path = tmp_path_factory.mktemp("data") / "prose.txt"
    path.write_text(PROSE, "utf-8")
    return path


@pytest.fixture(scope="session")
def trained(prose):
    """A finished run that has learned PROSE's few sentences, with a future encoder and look-ahead heads."""
    from helpers import SMALL

    from minillm import TrainConfig, train

    settings = SMALL | dict(width=32, steps=300, dropout=0.0, future_layers=1, lookahead=3, learning_rate=0.01)
    run = Path(os.environ["MINILLM_TEST_CACHE"], "trained")  # the first worker to ask trains it for all
    with FileLock(run.with_suffix(".lock")):
        if not (run / "result.json").exists():
            train(TrainConfig(data=prose, out=run, **settings))
    return run
