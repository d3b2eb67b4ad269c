"""One experiment never answers for another, and a researcher's own pieces work."""

import functools
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import BYTES, FUTURE, PROSE, SMALL, next_logprobs, random_model, stored_arrays
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minillm import (
    GPT,
    Attention,
    Beam,
    Checkpoint,
    Greedy,
    TrainConfig,
    UsageError,
    generate,
    load,
    perplexity,
    score,
    train,
)
from minillm.model import layers, tiling
from minillm.storage import runs
from minillm.storage.checkpoint import read_arrays


@pytest.fixture
def config(prose, tmp_path):
    return TrainConfig(data=prose, out=tmp_path / "run", **SMALL | dict(dropout=0.0))


def with_attention(**methods):
    attention = type("Variant", (Attention,), methods)

    class Variant(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            for block in self.h:
                block.attn = attention(config, nnx.Rngs(key))

    return Variant


def z_loss(logits, targets, weight):
    z = jax.nn.logsumexp(logits, -1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses + weight * z**2, {"z": z, "right": logits.argmax(-1) == targets}


def test_other_arguments_get_another_folder_and_own_metrics_reach_every_log(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, heard = replace(config, out=None, optimizer="adamw", tensorboard=True), []
    losses = [functools.partial(z_loss, weight=weight) for weight in (0.0, 0.01)]
    first, second, again = (train(config, loss=x, progress=heard.append) for x in (*losses, losses[1]))
    assert (second.run, again.run, again.resumed_from) == (first.run + "-2", second.run, 20)
    assert first.validation.loss != second.validation.loss == again.validation.loss
    with pytest.raises(UsageError, match="other code.*its loss.*another out"):
        train(replace(config, out=first.run), loss=losses[1])

    rows = runs.read_metrics(tmp_path / first.run)
    assert rows[0]["z"] == pytest.approx(np.log(257), abs=0.02) and rows[0]["right"] < 0.1 < rows[-1]["right"]
    assert next(now.metrics for now in heard if now.task == "Training") == rows[0]
    events = EventAccumulator(str(tmp_path / first.run / runs.EVENTS)).Reload().Scalars("z")
    assert [event.value for event in events] == pytest.approx([row["z"] for row in rows])
    for name in "loss", "val_loss", "flops", "loss_2":
        with pytest.raises(UsageError, match=f"metric '{name}' needs another name"):
            train(config, loss=lambda logits, _, name=name: (logits[..., 0], {name: logits[..., 0]}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_edited_class_neither_reports_nor_resumes_the_old_run(config, dtype, caplog):
    config, slope = replace(config, optimizer="adamw", dtype=dtype, pause_at=10), [0.0]
    model = with_attention(score_mod=lambda self, scores, queries, keys: scores - slope[0] * (queries - keys))
    train(config, model=model)
    assert load(config.out, model=model) and not caplog.text
    slope[0] = 0.1
    with pytest.raises(UsageError, match="other code"):
        train(replace(config, pause_at=None), model=model)
    assert load(config.out, model=model) and "this Variant is other code" in caplog.text
    slope[0] = 0.0
    assert train(replace(config, pause_at=None), model=model).resumed_from == 10


def test_an_edit_of_how_the_weights_begin_is_noticed(config, monkeypatch):
    train(config := replace(config, optimizer="adamw", steps=2))
    monkeypatch.setattr(layers, "INIT_STD", 0.021)
    with pytest.raises(UsageError, match="its initial weights"):
        train(config)


def test_any_optimizer_resumes_bit_for_bit_and_another_is_refused(config, tmp_path):
    def odd(rate, b1=0.9):  # its state has a random key, bfloat16, counts, and a rate of its own
        lion = optax.inject_hyperparams(optax.lion, static_args="mu_dtype")(rate, b1=b1, mu_dtype=jnp.bfloat16)
        return optax.chain(optax.add_noise(1e-6, 0.5, jax.random.key(0)), lion)

    train(replace(config, out=tmp_path / "whole"), optimizer=odd)
    train(replace(config, pause_at=7), optimizer=odd)
    with pytest.raises(UsageError, match="its optimizer gave"):
        train(config, optimizer=functools.partial(odd, b1=0.8))
    with pytest.raises(UsageError, match=r"other code: its 0.count is \(\), and would now be absent|its .* is absent"):
        train(config, optimizer=functools.wraps(odd)(lambda rate: optax.adam(rate)))
    assert "--optimizer" not in train(config, optimizer=odd).flags
    assert stored_arrays(config.out, 20) == stored_arrays(tmp_path / "whole", 20)
    before, last = (runs.step_folder(config.out, step) / runs.WEIGHTS for step in (16, 20))
    moved = np.abs(read_arrays(last)["ln_f.bias"] - read_arrays(before)["ln_f.bias"]).max()
    assert moved == pytest.approx(sum(row["learning_rate"] for row in runs.read_metrics(config.out)[16:]), rel=0.01)
    for wrong, message in (
        (dict(optimizer=optax.adam(0.1)), "a function from"),
        (dict(optimizer=odd), "replaces --weight"),
    ):
        with pytest.raises(UsageError, match=message):
            train(
                replace(config, out=tmp_path / "c", weight_decay=0.5 if callable(wrong["optimizer"]) else None), **wrong
            )


def test_a_model_that_sees_ahead_is_warned_of(config, caplog):
    def attend(self, q, k, v, visible, rng):
        return Attention.attend(self, q, k, v, jnp.tri(q.shape[2], k=1, dtype=bool)[None], rng)

    train(config := replace(config, optimizer="adamw", steps=1))
    assert "not causal" not in caplog.text
    shutil.rmtree(config.out)
    train(config, model=with_attention(attend=attend))
    assert "Variant is not causal" in caplog.text


def all_three(scores, distance):
    """ALiBi, a soft cap and a window."""
    slopes = 0.3 / (1 + jnp.arange(scores.shape[1]))[:, None, None]
    return jnp.where(distance < 11, 3 * jnp.tanh(scores / 3) - slopes * distance, -jnp.inf)


def by_hand(self, q, k, v, visible, rng):
    distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
    return jax.nn.softmax(jnp.where(distance >= 0, all_three(q @ k.mT / 8**0.5, distance), -jnp.inf)) @ v


def test_a_score_mod_is_right_in_scoring_tasks_and_every_decoder_with_the_cache(monkeypatch, caplog):
    monkeypatch.setattr(tiling, "SPAN", 16)
    modified = with_attention(score_mod=lambda self, scores, queries, keys: all_three(scores, queries - keys))
    model, reference = (
        random_model(model_class=x, layers=1, future=FUTURE) for x in (modified, with_attention(attend=by_hand))
    )
    checkpoint, text = Checkpoint(model, BYTES), PROSE[:20].encode("ascii", "replace").decode()

    def logprob(ids, begin):
        return pytest.approx(sum(next_logprobs(reference, ids[:n])[ids[n]] for n in range(begin, len(ids))), abs=1e-3)

    assert -19 * perplexity(checkpoint, text, start_token=False).loss == logprob([*text.encode()], 1)
    scores = score(checkpoint, [(text + "x", ending) for ending in ("aaa", "bbb")])
    assert scores[1].logprob == logprob([*text.encode(), *b"xbbb"], 21)
    for options in dict(strategy=Greedy()), dict(strategy=Beam(width=3)), dict(speculative=True, seed=0):
        [result] = generate(checkpoint, "the", max_new_tokens=25, **options)
        assert result.logprob == logprob([*b"the", *result.tokens], 3)
    assert not caplog.text


def test_a_window_by_arange_is_caught_at_the_length_that_is_decoded(caplog):
    def attend(self, q, k, v, visible, rng):
        near = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2]) < 16
        return Attention.attend(
            self, q, k, v, near & (jnp.tri(q.shape[2], dtype=bool)[None] if visible is None else visible), rng
        )

    model = random_model(model_class=with_attention(attend=attend), layers=1)
    [result] = generate(Checkpoint(model, BYTES), "the", strategy=Greedy(), max_new_tokens=28)
    ids = [*b"the", *result.tokens]
    assert result.tokens == [next_logprobs(model, ids[:n]).argmax() for n in range(3, 31)]
    assert "each step reads the whole window" in caplog.text


def test_flops_and_seconds_add_up_across_a_pause(config):
    train(replace(config, pause_at=7))
    train(config)
    per_token = 6 * (12 * 16**2 + 257 * 16 + 32 * 16)
    assert [row["flops"] for row in runs.read_metrics(config.out)] == [n * 8 * 32 * per_token for n in range(1, 21)]
    seconds = runs.progress_along(config.out, "seconds")
    assert list(seconds) == list(range(1, 21)) and list(seconds.values()) == sorted(seconds.values())
