"""A batch always fits."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from helpers import PROSE, SMALL, random_checkpoint, step_for

from minillm import TrainConfig, UsageError, perplexity, train


@pytest.mark.slow
def test_a_batch_is_split_to_fit_and_resumes_in_its_folder_where_it_need_not_be(prose, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config = TrainConfig(data=prose, **SMALL)
    whole = train(replace(config, out="whole"))
    monkeypatch.setenv("MINILLM_MEMORY", "0.0005")
    with caplog.at_level("INFO", "minillm"):
        paused = train(replace(config, pause_at=7))
    assert "so it is split: --accumulate" in caplog.text and "--accumulate" not in paused.flags
    with pytest.raises(UsageError, match="With --accumulate 1, a step needs"):
        train(replace(config, accumulate=1))
    monkeypatch.setenv("MINILLM_MEMORY", "0.00013")
    with pytest.raises(UsageError, match="one row at a time.*--remat.*fsdp"):
        train(replace(config, out="refused"))
    assert not Path("refused").exists()
    monkeypatch.delenv("MINILLM_MEMORY")
    resumed = train(config)
    assert (resumed.run, resumed.resumed_from) == (paused.run, 7)
    assert resumed.validation.loss == pytest.approx(whole.validation.loss, abs=1e-3)


def test_a_scoring_batch_is_halved_to_fit(monkeypatch, caplog):
    checkpoint, text = random_checkpoint(layers=1), PROSE[:250]
    expected = perplexity(checkpoint, text).loss
    monkeypatch.setenv("MINILLM_MEMORY", "0.0002")
    with caplog.at_level("INFO", "minillm"):
        assert perplexity(checkpoint, text).loss == pytest.approx(expected) and "do not fit in memory" in caplog.text
    with pytest.raises(UsageError, match="--batch-size 16 needs"):
        perplexity(checkpoint, text, batch_size=16)
    monkeypatch.setenv("MINILLM_MEMORY", "0.00001")
    with pytest.raises(UsageError, match="one text of 32 tokens.*--window"):
        perplexity(checkpoint, text)


def scratch(model, **settings):
    return step_for(model, **settings).compile(model.config.context).memory_analysis().temp_size_in_bytes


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
    def compile(lowered, real=jax.stages.Lowered.compile):
        if any(shape in lowered.as_text() for shape in ("tensor<8x32x16xf32>", "tensor<16x32x16xf32>")):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return real(lowered)

    checkpoint, text = random_checkpoint(layers=1, mlp_width=3), PROSE[:250]
    expected = perplexity(checkpoint, text).loss
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    assert perplexity(checkpoint, text).loss == pytest.approx(expected)
    (step_fn := step_for(checkpoint.model)).compile(32)
    assert step_fn.accumulate == 2
    with pytest.raises(UsageError, match="--batch-size 16 needs too much"):
        perplexity(checkpoint, text, batch_size=16)
