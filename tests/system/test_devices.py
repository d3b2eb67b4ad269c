"""Simulated CPU devices, real processes on loopback, and lowering for hardware that is not here."""

import functools
import inspect
import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import (
    FUTURE,
    SMALL,
    finish,
    flags,
    random_checkpoint,
    random_model,
    spawn,
    step_for,
    stored_arrays,
    wait_for,
    with_attention,
)

from minillm import Attention, Beam, Greedy, Sample, generate, save
from minillm.cli import runtime
from minillm.cli.parser import parse
from minillm.core import beam, decode
from minillm.core.kv_cache import KVCache
from minillm.core.train import Batch
from minillm.evaluation.spans import final_hidden_states, losses_at
from minillm.fast import attention
from minillm.system import devices
from minillm.training.compiled_step import CompiledStep
from minillm.training.step import run_step


def on_devices(count, *arguments):
    return spawn(*arguments, "--json", JAX_NUM_CPU_DEVICES=str(count), JAX_PLATFORMS="cpu")


def result_on(count, *arguments):
    return json.loads(finish(on_devices(count, *arguments))[0])


@pytest.mark.slow
def test_one_device_and_four_agree_and_resume_each_other(cli, prose, tmp_path):
    def command(name, **more):
        settings = SMALL | dict(block="llama", kv_heads=1, future_layers=1, lookahead=2, dtype="float32", eval_every=20)
        return "train", *flags(data=prose, out=tmp_path / name, **settings, **more)

    one = cli(*command("one"), "--json").json
    cli(*command("mixed", pause_at=5))
    split = result_on(4, *command("mixed", pause_at=10, shard="fsdp", accumulate=2), "--remat")
    copied = result_on(4, *command("mixed", pause_at=15))
    last = cli(*command("mixed"), "--json").json
    assert [(r["resumed_from"], r["devices"]) for r in (split, copied, last)] == [(5, 4), (10, 4), (15, 1)]
    assert split["state_bytes_per_device"] <= 0.35 * copied["state_bytes_per_device"]
    assert copied["state_bytes_per_device"] == one["state_bytes_per_device"]
    assert last["validation"]["loss"] == pytest.approx(one["validation"]["loss"], abs=1e-3)


@pytest.mark.slow
def test_a_new_encoder_on_a_frozen_trunk_starts_alike_when_sharded(cli, prose, tmp_path):
    save(random_checkpoint(layers=1), tmp_path / "base")
    settings = dict(data=prose, init=tmp_path / "base", future_layers=1, steps=20, optimizer="muon", dtype="float32")
    command = "train", *flags(**settings), "--freeze-trunk", "--out"
    one, four = cli(*command, tmp_path / "a", "--json").json, result_on(4, *command, tmp_path / "b", "--shard", "fsdp")
    assert four["validation"]["loss"] == pytest.approx(one["validation"]["loss"], abs=1e-3)
    assert four["state_bytes_per_device"] <= 0.35 * one["state_bytes_per_device"]


@pytest.mark.slow
def test_remat_at_least_halves_the_scratch_space_of_a_step():
    def scratch(remat):
        model = random_model(layers=4, width=64, context=64)
        return step_for(model, batch_size=16, remat=remat).compile(64).memory_analysis().temp_size_in_bytes

    assert scratch(True) < 0.5 * scratch(False)


@pytest.mark.slow
def test_a_batch_that_the_devices_do_not_divide_is_refused():
    assert "--batch-size 6" in finish(on_devices(4, "train", "--batch-size", 6), status=2)[1]


def test_running_out_of_memory_names_the_flags(cli, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(CompiledStep, "make_state", lambda *_: jax.numpy.zeros(2**48, np.int8).block_until_ready())
    assert "--accumulate" in cli("train", *flags(data=prose, out=tmp_path, **SMALL), status=1).err


@pytest.mark.slow
def test_two_processes_match_one_and_survive_a_kill(prose, tmp_path):
    def command(name):
        return "train", *flags(data=prose, out=tmp_path / name, **SMALL | dict(steps=100, shard="fsdp"))

    def both(name):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            hosts = flags(coordinator=f"127.0.0.1:{probe.getsockname()[1]}", processes=2)
        return [on_devices(1, *command(name), *hosts, "--process-index", index) for index in (0, 1)]

    first, second = both("killed")
    wait_for(first, "Step 40")
    second.kill()
    first.communicate(timeout=200)
    second.communicate()
    assert first.returncode != 0
    resumed, silent = (finish(process)[0] for process in both("killed"))
    alone, resumed = result_on(2, *command("alone")), json.loads(resumed)
    assert silent == "" and resumed["devices"] == 2 and 20 <= resumed["resumed_from"] < 100
    assert resumed["validation"] | {"sources": 0} == pytest.approx(alone["validation"] | {"sources": 0})
    assert stored_arrays(tmp_path / "killed", 100) == stored_arrays(tmp_path / "alone", 100)


def lowered(platform, function, *arguments):
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmhaSoftmax{end}") for end in ("", "Backward")]
    flat, structure = jax.tree.flatten(arguments)
    call = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    exported = jax.export.export(call, platforms=[platform], disabled_checks=unchecked)(*flat)
    assert exported.platforms == (platform,)
    return exported.mlir_module()


@pytest.fixture(params=["cuda", "tpu"])
def platform(request, monkeypatch):
    """Take the paths written for that hardware. Lowering is all that this can check."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if request.param == "cuda" else "tpu")
    if request.param == "cuda":
        from jax._src.cudnn import fused_attention_stablehlo as cudnn

        monkeypatch.setattr("minillm.system.hardware._modern_gpu", lambda: True)
        monkeypatch.setattr(cudnn, "cuda_versions", SimpleNamespace(cudnn_get_version=lambda: 91500))
        monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True, raising=False)
        monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True, raising=False)
    yield request.param
    jax.clear_caches()


def test_the_training_step_and_the_scorer_lower(platform):
    model = random_model(future=FUTURE, dtype="bfloat16", layers=1)
    step_fn, tokens = step_for(model, optimizer="muon"), np.zeros((2, 2, 33), np.int32)
    batch = Batch(tokens.reshape(4, 33), np.ones((4, 32), np.float32))

    def step(state, batch):
        rng = jax.random.split(jax.random.key(0), 4)
        return run_step(step_fn.objective, 2, True, state, batch, rng, 0.1)

    def score(model, tokens):
        return losses_at(model, final_hidden_states(model, tokens), tokens, tokens)

    for text in lowered(platform, step, step_fn.shapes, batch), lowered(platform, score, model, tokens[0]):
        assert ("__cudnn$" in text) == (platform == "cuda")
    prefill = functools.partial(decode.fill_caches, slots=64)
    assert ("__cudnn$" in lowered(platform, prefill, model, tokens[0])) == (platform == "cuda")
    assert "__cudnn$" not in lowered(platform, score, model, tokens[0, :, :1])  # its backward pass refuses one token
    kept = jax.eval_shape(lambda tokens: jax.tree.leaves((prefill(model, tokens), model(tokens))), tokens[0])
    assert [x.dtype for x in kept] == ["bfloat16"] * 4 + ["float32"]  # two blocks' keys and values, and the logits


FORMULAS = {
    "the same": (lambda q, scale: q, lambda scores, distance: scores + 0),
    "another scale": (lambda q, scale: q * scale, lambda scores, distance: scores),
    "a soft cap": (lambda q, scale: q, lambda scores, distance: 50 * jax.numpy.tanh(scores / 50)),
    "a wide window": (lambda q, scale: q, lambda scores, distance: jax.numpy.where(distance < 30, scores, -np.inf)),
}


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", FORMULAS)
def test_cudnn_stands_in_only_for_the_formula_that_it_computes(platform, name, caplog):
    on_queries, on_scores = FORMULAS[name]
    variant = with_attention(
        formula=lambda self, q, *rest: Attention.formula(self, on_queries(q, 1.1), *rest),
        score_mod=lambda self, scores, q_idx, kv_idx: on_scores(scores, q_idx - kv_idx),
    )
    attention._warn_once.cache_clear()
    model = random_model(model_class=variant, dtype="bfloat16", layers=1)
    text = lowered(platform, final_hidden_states, model, np.zeros((2, 32), np.int32))
    assert ("__cudnn$" in text) == ("runs unoptimized" not in caplog.text) == (name == "the same")


@pytest.mark.parametrize(
    "options",
    [
        dict(strategy=Greedy()),
        dict(strategy=Sample(top_k=5)),
        dict(strategy=Beam()),
        dict(speculative=True),
    ],
)
def test_each_decoding_loop_lowers_without_calling_the_host(platform, monkeypatch, options):
    class Lowered(Exception):
        pass

    def lower_instead(function, begin, end):  # the arguments from `begin` to `end` are static
        def call(*arguments):
            def bound(*rest):
                return function(*rest[:begin], *arguments[begin:end], *rest[begin:])

            raise Lowered(lowered(platform, bound, *arguments[:begin], *arguments[end:]))

        return call

    def empty(model, tokens, slots):
        return [KVCache(*jax.numpy.zeros((2, len(tokens), 2, slots, 8)))] * 2

    monkeypatch.setattr(decode, "fill_caches", empty)
    monkeypatch.setattr("minillm.generation.generate.check_cache", lambda *_, **__: True)
    for module in "generate", "speculative":
        monkeypatch.setattr(f"minillm.generation.{module}.run_steps", lower_instead(decode.run_steps, 0, 0))
    monkeypatch.setattr(beam, "search", lower_instead(beam.search, 6, 8))
    checkpoint = random_checkpoint(future=FUTURE, dtype="bfloat16", layers=1)
    with pytest.raises(Lowered, match="stablehlo.while") as caught:
        generate(checkpoint, "a", max_new_tokens=8, no_repeat_ngram=2, stop="ab", **options)
    assert "callback" not in str(caught.value)


@pytest.mark.slow
def test_fused_attention_is_causal_keeps_to_its_own_rows_under_fsdp_and_is_cached(tmp_path):
    done = subprocess.run([sys.executable, Path(__file__).with_name("fake_cudnn.py"), tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    seen = json.loads(done.stdout)
    assert seen["rows"] == [2] and seen["cached_programs"] == 1
    assert seen["fused"] == pytest.approx(seen["plain"], rel=0.02)


def test_the_mesh_takes_gpus_on_several_hosts(monkeypatch):
    class GPU(SimpleNamespace):
        __hash__, __eq__ = object.__hash__, object.__eq__

    gpus = [GPU(id=i, slice_index=i // 2, process_index=i // 2, platform="gpu", device_kind="H100") for i in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    monkeypatch.setattr(devices, "NamedSharding", lambda mesh, spec: mesh)
    assert list(devices.split_along(0).devices) == gpus


@pytest.mark.parametrize(("tasks", "gpus"), [("2", [0, 1, 2]), ("6", None)])
def test_on_slurm_the_coordinator_binds_its_own_address_and_no_host_reads_a_cache_of_its_own(monkeypatch, tasks, gpus):
    def detect(address, processes, index, local_device_ids, *_):
        return "127.0.0.1:1234", 2, 0, local_device_ids

    def initialize(*cluster, coordinator_bind_address, **_):
        raise StopIteration(*cluster, coordinator_bind_address)

    settings = {}
    for name, value in dict(SLURM_NTASKS=tasks, SLURM_STEP_NUM_NODES="2", CUDA_VISIBLE_DEVICES="4,5,7").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    inspect.signature(runtime.ClusterEnv.auto_detect_unset_distributed_params).bind(*range(6))
    monkeypatch.setattr(runtime.ClusterEnv, "auto_detect_unset_distributed_params", detect)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    with pytest.raises(StopIteration) as asked:
        runtime.join_hosts(parse(["train", "--distributed"]))
    assert asked.value.args == ("127.0.0.1:1234", 2, 0, gpus, "127.0.0.1:1234")
    assert settings == {"jax_compilation_cache_dir": None}


@pytest.mark.parametrize(("width", "split"), [(16, True), (512, False)])
def test_tuning_splits_the_cpu_for_a_narrow_model_only(cli, tmp_path, monkeypatch, width, split):
    asked = []
    save(random_checkpoint(layers=1, width=width), tmp_path / "base")
    monkeypatch.setattr(runtime, "split_cpu", lambda rows, _: asked.append(rows))
    cli("train", "--init", tmp_path / "base", "--data", tmp_path / "absent", status=2)
    assert asked == [4] * split


@pytest.mark.slow
def test_a_paused_run_resumes_on_as_many_devices_as_divide_its_batch(cli, prose, tmp_path):
    def command(name):
        return "train", *flags(data=prose, out=tmp_path / name, **SMALL)

    whole = cli(*command("whole"), "--json").json
    cli(*command("moved"), "--pause-at", 5)
    out, err = finish(on_devices(6, *command("moved")))
    assert "uses 4 of the 6 devices" in err and json.loads(out)["devices"] == 4
    assert json.loads(out)["validation"]["loss"] == pytest.approx(whole["validation"]["loss"], rel=1e-4)
