"""A batch always fits."""

import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import optax
import pytest
from helpers import PROSE, SMALL, finish, flags, random_checkpoint, random_model, spawn, step_for

from minillm import GPT, TrainConfig, UsageError, perplexity, train
from minillm.experiments.aux_loss import AuxLoss
from minillm.system import devices, hardware


def spare(monkeypatch, gigabytes):
    """Beside the arrays that other tests have left."""
    gc.collect()
    monkeypatch.setenv("MINILLM_MEMORY", f"{gigabytes + sum(x.nbytes for x in jax.live_arrays()) / 0.9e9:.9f}")


@pytest.mark.slow
def test_a_batch_is_split_to_fit_and_resumes_in_its_folder_where_it_need_not_be(prose, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config = TrainConfig(data=prose, **SMALL)
    whole = train(replace(config, out="whole"))
    spare(monkeypatch, 0.0005)
    with caplog.at_level("INFO", "minillm"):
        paused = train(replace(config, pause_at=7))
    assert "so it is split: --accumulate" in caplog.text and "--accumulate" not in paused.flags
    with pytest.raises(UsageError, match="With --accumulate 1, a step needs"):
        train(replace(config, accumulate=1))
    spare(monkeypatch, 0.00013)
    with pytest.raises(UsageError, match="one sequence at a time.*--remat.*fsdp"):
        train(replace(config, out="refused"))
    assert not Path("refused").exists()
    monkeypatch.delenv("MINILLM_MEMORY")
    resumed = train(config)
    assert (resumed.run, resumed.resumed_from) == (paused.run, 7)
    assert resumed.validation.loss == pytest.approx(whole.validation.loss, abs=1e-3)


def test_a_scoring_batch_is_halved_to_fit(monkeypatch, caplog):
    checkpoint, text = random_checkpoint(layers=1), PROSE[:250]
    expected = perplexity(checkpoint, text).loss
    spare(monkeypatch, 0.0002)
    with caplog.at_level("INFO", "minillm"):
        assert perplexity(checkpoint, text).loss == pytest.approx(expected) and "do not fit in memory" in caplog.text
    with pytest.raises(UsageError, match="--batch-size 16 needs"):
        perplexity(checkpoint, text, batch_size=16)
    spare(monkeypatch, 0.00001)
    with pytest.raises(UsageError, match="one text of 32 tokens.*--window"):
        perplexity(checkpoint, text)


def scratch(model, **settings):
    return step_for(model, **settings).compile(model.config.context).memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_fsdp_takes_no_more_scratch_than_copies_do():
    code = "from helpers import *; from test_memory import *\n"
    code += "model = random_model(layers=1, width=32, context=128, vocab_size=2001)\n"
    code += "print([scratch(model, batch_size=32, optimizer='muon', shard=x) for x in ('data', 'fsdp')])"
    eight = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    data, fsdp = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=eight))
    assert fsdp <= 1.1 * data


@pytest.mark.skipif(os.name != "posix" or jax.default_backend() != "cpu", reason="needs a shell script, and no GPU")
@pytest.mark.parametrize(("listed", "warned"), [("GPU 0: Tesla T4", True), ("No devices were found", False)])
def test_a_gpu_that_jax_overlooks_is_named_before_training(cli, tmp_path, monkeypatch, listed, warned):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ("JAX is using the CPU" in cli("train", "--data", tmp_path / "absent", status=2).err) == warned


def test_a_compiler_that_gives_up_for_lack_of_memory_gets_a_smaller_program(monkeypatch, caplog):
    def compile(lowered, *options, real=jax.stages.Lowered.compile):
        if any(shape in lowered.as_text() for shape in ("tensor<8x32x16xf32>", "tensor<16x32x16xf32>")):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return real(lowered, *options)

    checkpoint, text = random_checkpoint(layers=1, mlp_width=3), PROSE[:250]
    expected = perplexity(checkpoint, text).loss
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    assert perplexity(checkpoint, text).loss == pytest.approx(expected)
    (step_fn := step_for(checkpoint.model)).compile(32)
    assert step_fn.accumulate == 2
    with pytest.raises(UsageError, match="--batch-size 16 needs too much"):
        perplexity(checkpoint, text, batch_size=16)


def test_windows_is_sent_to_wsl2(monkeypatch):
    assert "pip install" in hardware.gpu_remedy()
    monkeypatch.setattr(hardware.sys, "platform", "win32")
    assert "WSL2" in hardware.gpu_remedy() and "pip install" not in hardware.gpu_remedy()


def test_a_small_model_is_split_to_fit_the_cache_unless_it_uses_a_statistic_of_the_whole_batch():
    class Own(GPT):
        pass

    class Centred(GPT):
        def logits(self, features):
            return super().logits(features - features.mean(0))

    class Sowing(GPT):
        def logits(self, features):
            self.sow(AuxLoss, "hinge", jax.nn.relu(-jax.numpy.square(features).mean()))  # it is 0 in the check
            return super().logits(features)

    def count(loss=None, **settings):
        return step_for(random_model(vocab_size=4096, context=64, layers=1, **settings), loss, batch_size=32).counts(
            64
        )[0]

    per_target = optax.softmax_cross_entropy_with_integer_labels
    assert count() == count(model_class=Own) == count(per_target) == 8
    assert count(plain=True) == count(width=512) == count(model_class=Centred) == count(model_class=Sowing) == 1
    assert count(lambda *x: per_target(*x) / per_target(*x).mean()) == 1


@pytest.mark.slow
def test_gradients_cross_between_devices_once_whatever_the_micro_batches():
    code = "from helpers import *\n"
    code += "print(step_for(random_model(layers=1), batch_size=16, accumulate=4).compile(32).as_text())"
    four = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    program = subprocess.check_output([sys.executable, "-c", code], env=four, text=True)
    loops, entry = program.split("\nENTRY ")
    assert " while(" in entry and re.search(r" all-reduce(-start)?\(", entry) and " all-reduce" not in loops


def test_a_stopped_run_frees_its_state_and_arrays_in_use_are_counted(prose, tmp_path):
    def stop(progress):
        if progress.task == "Training":
            held.append(devices.memory_free())
            raise KeyboardInterrupt

    gc.collect()
    held, before = [], devices.memory_free()
    with pytest.raises(KeyboardInterrupt) as traceback:  # a notebook keeps this
        train(TrainConfig(data=prose, out=tmp_path / "run", **SMALL), progress=stop)
    assert traceback and before - devices.memory_free() < (before - held[0]) / 5


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 6, 8])
def test_a_default_batch_fits_any_number_of_devices(trained, prose, tmp_path, count):
    command = "train", *flags(init=trained, data=prose, val_data=prose, steps=1, out=tmp_path / "run"), "--json"
    assert json.loads(finish(spawn(*command, JAX_NUM_CPU_DEVICES=str(count)))[0])["devices"] == count


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="needs ulimit, and no GPU")
def test_a_model_past_a_ulimit_is_refused(prose, tmp_path):
    shape = flags(data=prose, tokenizer="bytes", layers=12, width=1024, heads=8, out=tmp_path / "run")
    command = ["bash", "-c", 'ulimit -v 4000000; exec "$@"', "bash", sys.executable, "-m", "minillm", "train", *shape]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "on each device" in result.stderr
