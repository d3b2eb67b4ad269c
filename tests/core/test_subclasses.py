"""A user's class and loss."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    BYTES,
    FUTURE,
    PROSE,
    SMALL,
    next_logprobs,
    random_checkpoint,
    random_model,
    stored_arrays,
    with_attention,
)

import minillm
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
from minillm.fast import attention
from minillm.storage import runs
from minillm.training.validation_split import Texts


class OddMLP(nnx.Module):
    def __init__(self, width, rngs):
        self.up = nnx.Linear(width, 7, rngs=rngs)
        self.down = nnx.Param(0.1 * rngs.normal((2, 7, width)))
        self.scale = nnx.Param(jnp.ones(()))
        self.order = jnp.arange(7)[::-1]  # no parameter

    def __call__(self, x):
        return self.scale[...] * jnp.einsum("btu,kuw->btw", jax.nn.relu(self.up(x))[..., self.order], self.down[...])


class SharpAttention(Attention):
    def attend(self, q, *rest):
        return super().attend(2 * q, *rest)


class OddGPT(GPT):
    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        self.h[0].mlp, self.h[0].attn = OddMLP(config.width, nnx.Rngs(key)), SharpAttention(config, nnx.Rngs(key))

    def logits(self, features):
        return 5 * jnp.tanh(super().logits(features) / 5)


def doubled(logits, targets):
    return 2 * optax.softmax_cross_entropy_with_integer_labels(logits, targets)


def assert_decodes_and_scores_as_it_computes(checkpoint):
    for strategy in Greedy(), Beam(width=2):
        [result] = generate(checkpoint, "the", strategy=strategy, max_new_tokens=6)
        steps = [next_logprobs(checkpoint.model, [*b"the", *result.tokens[:i]])[t] for i, t in enumerate(result.tokens)]
        assert len(steps) == 6 and result.logprob == pytest.approx(sum(steps), abs=1e-4)
    scores = minillm.score(checkpoint, [("the", "n"), ("the", "y")])
    assert [s.logprob for s in scores] == pytest.approx(next_logprobs(checkpoint.model, [*b"the"])[[*b"ny"]], abs=1e-4)


@pytest.mark.slow
def test_an_own_model_and_loss_train_resume_score_and_decode(cli, prose, tmp_path):
    config, own = TrainConfig(data=prose, out=tmp_path / "a", **SMALL), dict(model=OddGPT, loss=doubled)
    whole = train(config, **own)
    train(replace(config, out=tmp_path / "b", pause_at=7), **own)
    for wrong, message in (dict(model=OddGPT), "the loss was doubled"), (dict(loss=doubled), "class was OddGPT"):
        with pytest.raises(UsageError, match=message):
            train(replace(config, out=tmp_path / "b"), **wrong)
    train(replace(config, out=tmp_path / "b"), **own)
    assert stored_arrays(tmp_path / "a", 20) == stored_arrays(tmp_path / "b", 20)
    assert runs.read_metrics(tmp_path / "a")[0]["loss"] == pytest.approx(2 * np.log(257), rel=0.02)

    checkpoint = load(tmp_path / "a", model=OddGPT)
    assert (
        checkpoint.model.h[0].mlp.order.tolist() == [6, 5, 4, 3, 2, 1, 0] and checkpoint.model.h[0].mlp.scale[...] != 1
    )
    held_out = Texts(minillm.TrainConfig(data=prose)).split(None, None).val
    assert whole.validation.loss == pytest.approx(minillm.perplexity(checkpoint, held_out).loss)
    assert_decodes_and_scores_as_it_computes(checkpoint)
    for command in ("generate",), ("params",), ("export", "--out", tmp_path / "c"):
        assert "holds a OddGPT" in cli(command[0], tmp_path / "a", *command[1:], status=2).err
    with pytest.raises(UsageError, match="OddGPT, so it cannot be exported"):
        minillm.export(checkpoint, tmp_path / "c")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["None", "optax.adam"])
def test_an_own_model_loss_and_optimizer_train_alike_when_sharded(prose, tmp_path, optimizer):
    config = TrainConfig(data=prose, out=tmp_path / "a", **SMALL)
    whole = train(config, model=OddGPT, loss=doubled, optimizer=eval(optimizer))
    train(replace(config, out=tmp_path / "c", pause_at=7), model=OddGPT, loss=doubled, optimizer=eval(optimizer))
    settings = SMALL | dict(data=str(prose), out=str(tmp_path / "c"), shard="fsdp", remat=True)
    script = "import jax; jax.config.update('jax_num_cpu_devices', 2); from test_subclasses import *\n"
    script += f"own = dict(model=OddGPT, loss=doubled, optimizer={optimizer})\n"
    script += f"print(train(TrainConfig(**{settings!r}), **own).validation.loss)"
    sharded = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, check=True)
    assert json.loads(sharded.stdout) == pytest.approx(whole.validation.loss, abs=2e-3)


def test_a_part_that_looks_back_by_itself_decodes_without_a_cache(caplog):
    class Shift(nnx.Module):
        def __call__(self, x):
            return jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]

    class ShiftGPT(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            self.h[0].mlp = Shift()

    with caplog.at_level("INFO", "minillm"):
        assert_decodes_and_scores_as_it_computes(Checkpoint(random_model(model_class=ShiftGPT, layers=1), BYTES))
    assert "each step recomputes the whole window" in caplog.text


def test_what_would_be_lost_or_never_called_is_refused(prose, tmp_path):
    class Calls(GPT):
        def __call__(self, tokens, *, key=None):
            return 2 * super().__call__(tokens)

    class Ties(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            self.h[0].ln_2 = self.h[0].ln_1

    config = TrainConfig(data=prose, out=tmp_path / "run", **SMALL)
    for own, message in [
        (dict(model=Calls), "Calls overrides __call__"),
        (dict(model=Ties), "h.0.ln_2.bias is also h.0.ln_1.bias"),
        (dict(model=random_model()), "not an instance"),
        (dict(loss=lambda logits, targets: logits.mean()), "a loss for each target"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(config, **own)
    swapped = nnx.clone(random_checkpoint(positions="learned").model)
    swapped.h[1].attn = SharpAttention(swapped.config, nnx.Rngs(0))
    for write in minillm.save, minillm.export:
        with pytest.raises(UsageError, match="h.1.attn is not what GPT builds"):
            write(Checkpoint(swapped, BYTES), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def all_three(scores, distance):
    """ALiBi, a soft cap and a window."""
    slopes = 0.3 / (1 + jnp.arange(scores.shape[1]))[:, None, None]
    return jnp.where(distance < 11, 3 * jnp.tanh(scores / 3) - slopes * distance, -jnp.inf)


def by_hand(self, q, k, v, mask, rng):
    distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
    return jax.nn.softmax(jnp.where(distance >= 0, all_three(q @ k.mT / 8**0.5, distance), -jnp.inf)) @ v


@pytest.mark.slow
def test_a_score_mod_is_right_in_scoring_tasks_and_every_decoder_with_the_cache(monkeypatch, caplog):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 16)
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
    def attend(self, q, k, v, mask, rng):
        near = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2]) < 16
        return Attention.attend(
            self, q, k, v, near & (jnp.tri(q.shape[2], dtype=bool)[None] if mask is None else mask), rng
        )

    model = random_model(model_class=with_attention(attend=attend), layers=1)
    [result] = generate(Checkpoint(model, BYTES), "the", strategy=Greedy(), max_new_tokens=28)
    ids = [*b"the", *result.tokens]
    assert result.tokens == [next_logprobs(model, ids[:n]).argmax() for n in range(3, 31)]
    assert "each step recomputes the whole window" in caplog.text
