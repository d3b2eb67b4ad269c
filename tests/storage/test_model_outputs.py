"""A checkpoint knows its code. tests/test_edits.py tries the same on edited copies of the source."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BYTES, FUTURE, LLAMA, forward, random_checkpoint, random_model

from minillm import GPT, Attention, Checkpoint, FutureConfig, UsageError, count_parameters, export, load, save
from minillm.core.parameters import params_of
from minillm.core.positions import rope
from minillm.experiments import model_outputs, stock

SHAPES = [
    dict(positions="learned", future=FUTURE),
    dict(positions="sinusoidal", untied=True, kv_heads=1, future=FutureConfig(input="last")),
    LLAMA | dict(rope_scaling=(8.0, 1.0, 4.0, 16)),
]


@pytest.mark.parametrize("shape", SHAPES, ids=["learned", "sinusoidal", "llama"])
def test_the_judge_computes_what_the_model_does(shape):
    model, tokens = random_model(**shape), np.random.default_rng(0).integers(257, size=32)
    judged = stock.logits(model.config, params_of(model), tokens, np.arange(32))
    np.testing.assert_allclose(judged, forward(model, tokens[None])[0], atol=1e-4)


def test_a_check_that_has_passed_once_does_not_run_the_model_again(tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "a")
    export(load(tmp_path / "a"), tmp_path / "first")
    monkeypatch.delattr(model_outputs, "predictions")
    export(load(tmp_path / "a"), tmp_path / "b")
    assert count_parameters(load(tmp_path / "b")) == count_parameters(random_model())
    assert repr(load(tmp_path / "a")) == "Checkpoint(GPT of 2 layers × 16, context 32, 257 tokens, step 0)"


def test_a_patch_is_judged_by_what_it_computes(tmp_path, monkeypatch):
    checkpoint = Checkpoint(random_model(layers=1, mlp_width=11), BYTES)
    save(checkpoint, tmp_path / "ours")
    export(checkpoint, tmp_path / "outside")
    monkeypatch.setattr(Attention, "score_mod", lambda self, scores, q_idx, kv_idx: scores + q_idx)  # softmax undoes it
    export(load(tmp_path / "outside"), tmp_path / "tidier")

    monkeypatch.setattr(Attention, "score_mod", lambda self, scores, q_idx, kv_idx: scores + 0.1 * kv_idx)
    for name in "ours", "outside":
        with pytest.raises(UsageError, match="different code.*git diff.*--allow-changed-code"):
            load(tmp_path / name)
    save(changed := load(tmp_path / "ours", allow_changed_code=True), tmp_path / "changed")
    with pytest.raises(UsageError, match="cannot be exported"):
        export(changed, tmp_path / "wrong.gguf")
    assert load(tmp_path / "changed") and not list(tmp_path.glob("*wrong*"))

    monkeypatch.undo()
    with pytest.raises(UsageError, match="different code"):
        load(tmp_path / "changed")


@pytest.mark.parametrize(("vocab_size", "context"), [(257, 32), (300, 2), (1024, 7)])
def test_an_edit_that_acts_only_at_the_end_token_is_seen(tmp_path, monkeypatch, vocab_size, context):
    def restarting(self, tokens, positions=None, *rest, forward=GPT.forward):
        places = jnp.arange(tokens.shape[1])[None]
        return forward(self, tokens, places - jax.lax.cummax(places * (tokens == 256), 1), *rest)

    checkpoint = random_checkpoint(layers=1, vocab_size=vocab_size, context=context)
    save(checkpoint, tmp_path / "stock")
    with monkeypatch.context() as patch:
        patch.setattr(GPT, "forward", restarting)
        with pytest.raises(UsageError, match="different code"):
            load(tmp_path / "stock")
        with pytest.raises(UsageError, match="cannot be exported"):
            export(checkpoint, tmp_path / "outside")
        save(checkpoint, tmp_path / "edited")
    with pytest.raises(UsageError, match="different code"):
        load(tmp_path / "edited")


def test_on_a_tpu_the_check_runs_on_the_host(monkeypatch):
    asked, model = [], random_model(layers=1)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: asked.append(backend) or jax.devices())
    assert model_outputs.predictions(model, 8) == pytest.approx(
        model_outputs.predictions(model, 8, use_reference=True), abs=1e-4
    )
    assert "cpu" in asked and "pow" not in str(jax.make_jaxpr(rope)(jnp.ones((2, 4)), jnp.arange(2)))


def test_a_result_is_not_reused_for_other_weights(tmp_path, monkeypatch):
    for name, scale in ("small", 0.01), ("large", 0.9):
        export(random_checkpoint(layers=1, scale=scale), tmp_path / name)
    monkeypatch.setattr(Attention, "score_mod", lambda self, scores, *_: scores.clip(-1, 1))
    assert load(tmp_path / "small")  # its scores never reach the cap
    with pytest.raises(UsageError, match="different code"):
        load(tmp_path / "large")


@pytest.mark.parametrize(("name", "value"), [("epsilon", 0.5), ("extra", functools.partial(abs))])
@pytest.mark.parametrize("write", [save, export])
def test_no_file_loses_a_patch_of_an_instance(tmp_path, write, name, value):
    model = jax.tree.map(lambda x: x, random_model())
    vars(model.ln_f)[name] = value
    with pytest.raises(UsageError, match=f"ln_f.{name} is not what GPT builds"):
        write(Checkpoint(model, BYTES), tmp_path / "a")
