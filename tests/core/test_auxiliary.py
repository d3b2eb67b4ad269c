import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import BYTES, first_step, random_model, with_attention

from minillm import GPT, MLP, AuxLoss, Checkpoint, UsageError, count_parameters
from minillm.fast import attention
from minillm.system import hardware

ROWS = np.random.default_rng(0).integers(257, size=(4, 9))


def sowing(name, value):
    class Sowing(MLP):
        def __call__(self, x):
            self.sow(AuxLoss, name, value(x))
            return super().__call__(x)

    class Model(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            for block in self.h:
                block.mlp = Sowing(config, nnx.Rngs(key))

    return Model


SQUARES = sowing("size", lambda x: jnp.square(x).mean())


@pytest.mark.slow
def test_it_is_summed_over_modules_and_weighs_the_same_however_a_batch_is_split():
    model = random_model(model_class=SQUARES)
    whole, moments = first_step(model, ROWS)
    states = model.inspect(ROWS[:, :-1], attention=False).hidden_states
    inputs = [
        b.ln_2(x + b.attn(b.ln_1(x), jnp.arange(8)[None], None, None)[0])
        for b, x in zip(model.h, states[:2], strict=True)
    ]
    assert whole["size"] == pytest.approx(sum(float(jnp.square(x).mean()) for x in inputs), rel=1e-5)
    without = first_step(random_model(), ROWS)[0]
    assert (
        whole["loss"] == pytest.approx(without["loss"]) and abs(whole["gradient_norm"] - without["gradient_norm"]) > 0.1
    )

    split, split_moments = first_step(model, ROWS, accumulate=2, remat=True)
    assert split == pytest.approx(whole, rel=1e-5)
    for name, moment in moments.items():
        np.testing.assert_allclose(split_moments[name], moment, atol=1e-7)


def test_outside_training_it_leaves_no_trace():
    model = random_model(model_class=SQUARES)
    before = jax.tree.structure(model)
    np.testing.assert_allclose(jax.jit(lambda: model(ROWS))(), random_model()(ROWS), atol=1e-5)
    assert jax.tree.structure(model) == before and count_parameters(Checkpoint(model, BYTES))


@pytest.mark.parametrize(("name", "value", "message"), [("loss", jnp.mean, "another name"), ("a", jnp.abs, "a scalar")])
def test_one_that_cannot_be_logged_is_refused(name, value, message):
    with pytest.raises(UsageError, match=message):
        first_step(random_model(model_class=sowing(name, value), layers=1), ROWS)


def in_scores(self, scores, *_):
    self.sow(AuxLoss, "sown", jnp.square(scores).mean())
    return scores


class InLogits(GPT):
    def logits(self, features):
        self.sow(AuxLoss, "sown", jnp.square(jax.nn.logsumexp(logits := super().logits(features), -1)).mean())
        return logits


@pytest.mark.parametrize("model_class", [with_attention(score_mod=in_scores), InLogits])
def test_it_is_the_same_where_attention_and_logits_would_come_in_parts(monkeypatch, model_class):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 2)
    monkeypatch.setattr(hardware, "logits_at_once", lambda: 3000)
    fast, plain = (first_step(random_model(model_class=model_class, layers=1, plain=x), ROWS)[0] for x in (False, True))
    assert fast == pytest.approx(plain, rel=1e-5) and fast["sown"] > 0
