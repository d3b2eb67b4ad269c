import shutil
from dataclasses import asdict, replace

import jax
import numpy as np
import optax
import pytest
from helpers import FUTURE, PROSE, SMALL, first_step, next_logprobs, random_checkpoint, random_model, step_for

from benchmarks.steps import batch_of, plan_for
from minillm import FutureConfig, TrainConfig, UsageError, load, perplexity, save, train
from minillm.core.parameters import params_of
from minillm.core.train import Batch, dropout_rng, learning_rate
from minillm.experiments.model_class import assemble
from minillm.storage import native, runs
from minillm.storage.runs import read_metrics
from minillm.system import hardware
from minillm.training.validation_split import Texts

BATCH = np.random.default_rng(0).integers(0, 257, (8, 17))


def objective(model, loss_weights):
    batch, chosen = Batch(jax.numpy.array(BATCH[:1]), jax.numpy.float32([loss_weights])), step_for(model).objective
    return jax.tree.map(float, jax.jit(lambda: chosen.loss(model, model.forward(batch.inputs)[0], batch, batch))())


def test_a_run_learns_and_reports_what_eval_would(cli, trained, prose):
    rows = read_metrics(trained)
    assert [row["step"] for row in rows] == list(range(1, 301))
    assert rows[-1]["loss"] < 0.5 < 5 < rows[0]["loss"]
    assert min(rows[-1]["accuracy_2"], rows[-1]["accuracy_3"]) > 0.7
    assert load(trained).step == min((row["val_loss"], row["step"]) for row in rows if "val_loss" in row)[1]
    expected = perplexity(load(runs.step_folder(trained, 300)), Texts(TrainConfig(data=prose)).split(None, None).val)
    assert rows[-1]["val_loss"] == pytest.approx(expected.loss)
    assert cli("compare", trained, "--json").json["models"][0]["result"] | {"sources": 0} == pytest.approx(
        asdict(expected) | {"sources": 0}
    )


def test_the_loss_is_next_token_alone_and_each_head_has_its_own_target():
    model = random_model(future=FUTURE)
    total, metrics = objective(model, np.ones(16))
    ids = BATCH[0]
    assert metrics["loss"] == pytest.approx(
        -np.mean([next_logprobs(model, ids[:n])[ids[n]] for n in range(1, 17)]), 1e-5
    )

    @jax.jit
    def third(ids):  # position t, given tokens t + 1 and t + 2, predicts token t + 3
        features = model.forward(ids[None, :-3])[0].features[0]
        second = model.future.look_ahead(model, 0, features, ids[1:-2], [])
        logits = model.logits(model.future.look_ahead(model, 1, second, ids[2:-1], []))
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[3:]).mean()

    assert metrics["loss_3"] == pytest.approx(float(third(ids)), 1e-5)
    assert total == pytest.approx(metrics["loss"] + 0.15 * (metrics["loss_2"] + metrics["loss_3"]), 1e-5)


@pytest.mark.parametrize("logits_at_once", [2**24, 2**12])
def test_the_order_loss_weighs_each_coming_token_by_how_soon_it_comes(monkeypatch, logits_at_once):
    monkeypatch.setattr(hardware, "logits_at_once", lambda: logits_at_once)
    model, ids = random_model(layers=1, future=FutureConfig(layers=0, lookahead=3, input="last")), BATCH[0]
    total, metrics = objective(model, np.ones(16))
    ranked = jax.jit(lambda x: model.logits(model.future.ranker(model.forward(x)[0].features)))(ids[None, :-1])
    logprobs = np.array(jax.nn.log_softmax(ranked[0]))
    losses = [-np.mean([logprobs[t, ids[t + 1 + k]] for t in range(16 - k)]) for k in range(3)]
    assert metrics["order_loss"] == pytest.approx(np.average(losses, weights=np.exp([0, -1, -2])), 1e-5)
    heads = (metrics["loss_2"] + metrics["loss_3"]) / 2
    assert total == pytest.approx(metrics["loss"] + heads + metrics["order_loss"], 1e-5)


def test_accumulation_equals_one_large_batch_with_dropout_and_uneven_weights():
    model, weights = random_model(dropout=0.2, layers=1, future=FUTURE), np.tri(8, 16) * np.arange(1, 17)
    whole, split = (first_step(model, BATCH, weights, accumulate=count) for count in (1, 4))
    assert split[0] == pytest.approx(whole[0], rel=1e-5)
    for name, moment in whole[1].items():  # after one step, these are the gradient and its square
        np.testing.assert_allclose(split[1][name], moment, atol=1e-7)


def test_the_loss_is_a_weighted_mean():
    model = random_model()
    loss, _ = objective(model, [0, 0, 1, 3] + [0] * 12)
    third, fourth = (-next_logprobs(model, BATCH[0, :n])[BATCH[0, n]] for n in (3, 4))
    assert loss == pytest.approx((third + 3 * fourth) / 4, rel=1e-5)


def test_a_step_of_adamw_is_optaxs_with_clipping_and_no_decay_on_norms_or_biases():
    model = random_model(layers=1)
    weights, ours = params_of(model), step_for(model, clip=0.1)
    decayed = {name: "weight" in name and "ln_" not in name for name in weights}
    theirs = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, b2=0.95, weight_decay=0.1, mask=decayed))

    def loss(weights):
        logits = assemble(model.config, weights)(BATCH[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, BATCH[:, 1:]).mean()

    @jax.jit
    def reference(expected, their_state):
        updates, their_state = theirs.update(jax.grad(loss)(expected), their_state, expected)
        return optax.apply_updates(expected, updates), their_state

    states = ours.make_state(jax.tree.map(np.array, weights)), weights, theirs.init(weights)
    for step in 1, 2:
        states = (
            ours(states[0], batch_of(BATCH), dropout_rng(np.uint32(0), step, len(BATCH)), 0.01)[0],
            *reference(*states[1:]),
        )
    for name, expected in states[1].items():
        assert np.median(np.abs(states[0].params[name] - expected)) < 1e-6, name  # Adam magnifies a gradient of 0
        np.testing.assert_allclose(states[0].opt_state[f"momentum.{name}"], states[2][1][0].mu[name], atol=1e-7)


@pytest.mark.parametrize("steps", [1, 2, 1000])
def test_the_rate_warms_up_and_decays_but_is_never_zero(steps):
    config = plan_for(steps=steps, learning_rate=2.0)
    rates = np.array([learning_rate(config, step + 1) for step in range(steps)])
    assert rates.min() > 0 and rates.max() == 2
    assert steps < 1000 or max(rates[0], rates[-1]) < 0.05


@pytest.mark.slow
def test_a_frozen_trunk_is_unchanged_and_has_no_optimizer_state(tmp_path, prose, caplog):
    save(base := random_checkpoint(positions="learned", layers=1), tmp_path / "base")
    config = TrainConfig(data=prose, init=tmp_path / "base", out=tmp_path / "run", context=16, steps=np.int64(30))
    config = replace(config, future_layers=1, freeze_trunk=True, learning_rate=0.01)
    train(replace(config, pause_at=10))
    save(random_checkpoint(positions="learned", layers=1, seed=1), tmp_path / "other")
    with pytest.raises(UsageError, match="the model of --init differs"):
        train(replace(config, init=tmp_path / "other"))
    shutil.rmtree(tmp_path / "base")  # a run holds all that it needs
    result, tuned = train(config), params_of(load(tmp_path / "run").model)
    assert "--init cannot be loaded" in caplog.text
    for name, before in params_of(base.model).items():
        np.testing.assert_array_equal(tuned[name], before)
    assert all(".future." in name for name in native.read_opt_state(runs.step_folder(tmp_path / "run", 30)))
    assert result.validation.loss < perplexity(base, PROSE[-800:]).loss - 1


def test_a_second_seed_compiles_nothing(prose, tmp_path):
    config, lowered = TrainConfig(data=prose, out=tmp_path / "a", **SMALL), []
    train(config)

    def listen(event, *_, **__):
        lowered.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    train(replace(config, out=tmp_path / "b", seed=1, learning_rate=0.02, steps=10))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not lowered
