"""A run is never lost."""

import errno
import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import SMALL, finish, flags, spawn, stored_arrays, wait_for

from minillm import TrainConfig, load, train
from minillm.storage import runs
from minillm.storage.runs import read_metrics
from minillm.training.compiled_step import CompiledStep

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU repeats bit for bit")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prose):
    return Path(train(TrainConfig(data=prose, out=tmp_path_factory.mktemp("unbroken"), **SMALL)).run)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "a run"


@pytest.fixture
def command(prose, run):
    return lambda **changes: ["train", *flags(**SMALL | dict(data=prose, out=run) | changes), "--json"]


def assert_same(run, unbroken):
    assert stored_arrays(run, 20) == stored_arrays(unbroken, 20)
    ours, theirs = ([(row["step"], row["loss"]) for row in read_metrics(path)] for path in (run, unbroken))
    assert ours == theirs


def test_seven_and_thirteen_steps_equal_twenty(cli, command, run, unbroken):
    assert cli(*command(pause_at=7, eval_every=3, save_every=2)).json["step"] == 7
    assert "already at step 7" in cli(*command(pause_at=5), status=2).err
    result = cli(*command(eval_every=11, dtype="float32", future_layers=0)).json
    assert (result["resumed_from"], result["step"]) == (7, 20)
    assert_same(run, unbroken)
    assert runs.saved_steps(run) == [20, 11]
    again = cli(*command())
    assert "already finished" in again.err and again.json == result | {"resumed_from": 20, "flags": again.json["flags"]}


def test_other_settings_or_text_are_refused_by_name(cli, command, run, unbroken, tmp_path):
    shutil.copytree(unbroken, run)
    (tmp_path / "other.txt").write_text(" ".join(map(str, range(900))))
    error = cli(*command(seed=1, data=tmp_path / "other.txt"), status=2).err
    assert "--seed was 0 and is now 1" in error and "the text of --data differs" in error
    assert_same(run, unbroken)


@pytest.mark.parametrize("file", [runs.WEIGHTS, runs.OPTIMIZER, runs.HEADER, runs.VOCABULARY])
def test_resuming_falls_back_past_damage(cli, command, run, unbroken, file):
    shutil.copytree(unbroken, run)
    damaged = runs.step_folder(run, 20) / file
    content = bytearray(damaged.read_bytes())
    content[-9] ^= 1
    damaged.write_bytes(content)
    result = cli(*command())
    assert f"{file} is damaged" in result.err and result.json["resumed_from"] == 16
    assert_same(run, unbroken)


def test_a_full_disk_leaves_earlier_checkpoints_whole(cli, command, run, unbroken, monkeypatch):
    def no_space(arrays, file, metadata):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    cli(*command(pause_at=7))
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.numpy.save_file", no_space)
        assert "No space left" in cli(*command(), status=1).err
    assert [load(runs.step_folder(run, step)).step for step in runs.saved_steps(run)] == [7, 4]
    cli(*command())
    assert_same(run, unbroken)


@pytest.mark.parametrize("what", ["loss", "weights"])
def test_nothing_that_is_not_finite_replaces_a_checkpoint(cli, command, run, monkeypatch, what):
    def poisoned(self, state, batch, rng, lr, step=CompiledStep.__call__):
        state, metrics = step(self, state, batch, rng, lr)
        if state.step == 10 and lr < 0.1:  # not the probe's
            state = state._replace(params=jax.tree.map(lambda x: x * np.float32("nan"), state.params))
        return state, metrics

    monkeypatch.setattr(CompiledStep, "__call__", poisoned)
    error = cli(*command(eval_every=100, save_every=4 if what == "loss" else 5), status=1).err
    assert ("loss is not finite at step 11" if what == "loss" else "Weights are not finite at step 10") in error
    assert load(run).step == (8 if what == "loss" else 5)


def test_a_folder_that_is_not_a_run_is_left_alone(cli, command, run):
    run.mkdir()
    (run / "run.json").write_text('{"mine": 1}')
    assert "not a minillm run" in cli(*command(), status=2).err
    assert [path.name for path in run.iterdir()] == ["run.json"]


@pytest.mark.slow
def test_signals_save_a_kill_loses_nothing_and_a_second_trainer_is_refused(cli, command, run, tmp_path):
    long = dict(steps=400, eval_every=20)
    for number, status in (signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9):
        process = spawn(*command(**long, save_every=1 if status < 0 else 1000))
        wait_for(process, "validation loss")
        process.send_signal(signal.SIGSTOP)
        assert "Another trainer" in cli(*command(**long), status=2).err
        if number == signal.SIGINT:  # as when Ctrl-C also ends `tee`
            process.stderr.close()
            process.stderr = None
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        finish(process, status)
        assert status < 0 or runs.saved_steps(run)[0] == read_metrics(run)[-1]["step"]
    # What a kill in the middle of a save or of a row leaves.
    shutil.copytree(runs.step_folder(run, runs.saved_steps(run)[0]), run / ".step-000399.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 398, "loss": 1}) + '\n{"step": 39')
    assert cli(*command(**long)).json["resumed_from"] > 40
    cli(*command(**long, out=tmp_path / "whole"))
    assert stored_arrays(run, 400) == stored_arrays(tmp_path / "whole", 400)
    assert read_metrics(run) == read_metrics(tmp_path / "whole")
    assert not list(run.glob(".step*"))


@pytest.mark.slow
def test_without_out_a_run_is_found_by_its_settings_whatever_its_folder_is_called(prose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = TrainConfig(data=prose, **SMALL)
    Path(train(replace(config, pause_at=2)).run).rename("checkpoints/renamed")
    same = replace(config, block="gpt2", clip=1, keep=5, eval_every=3, dtype="float32", pause_at=3)
    assert (train(same).run, train(same).resumed_from) == (str(Path("checkpoints/renamed")), 3)
    (tmp_path / "other.txt").write_text(" ".join(map(str, range(900))))
    others = [dict(seed=1), dict(steps=21), dict(weight_decay=0), dict(data="other.txt")]
    results = [train(replace(config, pause_at=1, **change)) for change in others]
    assert len({result.run for result in results}) == 4 and not any(result.resumed_from for result in results)


def test_a_run_resumes_in_another_dtype_and_then_keeps_it(cli, command):
    cli(*command(pause_at=7))
    assert "bfloat16 on" in cli(*command(dtype="bfloat16", pause_at=9)).err
    result = cli(*command())
    assert "bfloat16 on" in result.err and result.json["resumed_from"] == 9
