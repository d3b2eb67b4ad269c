import functools
import shutil
from dataclasses import asdict, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FUTURE, PROSE, SMALL, next_logprobs, random_checkpoint, random_model

from minillm import TrainConfig, UsageError, load, perplexity, save, train
from minillm.training.objectives import shifted
from minillm.model.weights import assemble, params_of, roles_of
from minillm.storage import native, runs
from minillm.storage.runs import read_metrics
from minillm.training.config import resolve
from minillm.training.optimizer import learning_rate, muon_or_adamw
from minillm.training.step import Batch, State, objective, train_step

BATCH = np.random.default_rng(0).integers(0, 257, (8, 17))


def optimizer_for(model, name):
    return functools.partial(muon_or_adamw, resolve(TrainConfig(optimizer=name)), roles_of(model), model.config.width)


def shares_of(weights, lookahead):
    weights = shifted(weights[0], lookahead)
    return [weights / weights.sum((1, 2), keepdims=True)]


def test_a_run_learns_and_reports_what_eval_would(cli, trained, prose):
    rows = read_metrics(trained)
    assert [row["step"] for row in rows] == list(range(1, 301))
    assert rows[-1]["loss"] < 0.5 < 5 < rows[0]["loss"]
    assert min(rows[-1]["accuracy_2"], rows[-1]["accuracy_3"]) > 0.7
    assert load(trained).step == min((row["val_loss"], row["step"]) for row in rows if "val_loss" in row)[1]
    expected = perplexity(load(runs.step_folder(trained, 300)), PROSE[-(len(PROSE) // 10) :])
    assert rows[-1]["val_loss"] == pytest.approx(expected.loss)
    assert cli("compare", trained, "--json").json["models"][0]["result"] == pytest.approx(asdict(expected))


def test_the_loss_is_next_token_alone_and_each_head_has_its_own_target():
    model = random_model(future=FUTURE)
    total, metrics = jax.tree.map(
        float, jax.jit(objective)(model, None, BATCH[:1], shares_of(np.ones((1, 1, 16)), 3)[0], None)
    )
    ids = BATCH[0]
    assert metrics["loss"] == pytest.approx(
        -np.mean([next_logprobs(model, ids[:n])[ids[n]] for n in range(1, 17)]), 1e-5
    )

    @jax.jit
    def third(ids):  # position t, given tokens t + 1 and t + 2, predicts token t + 3
        features = model.forward(ids[None, :-3])[0].features[0]
        logits = model.logits(model.look_ahead(1, model.look_ahead(0, features, ids[1:-2]), ids[2:-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[3:]).mean()

    assert metrics["loss_3"] == pytest.approx(float(third(ids)), 1e-5)
    assert total == pytest.approx(metrics["loss"] + 0.15 * (metrics["loss_2"] + metrics["loss_3"]), 1e-5)


def test_accumulation_equals_one_large_batch_with_dropout_and_uneven_weights():
    model = random_model(dropout=0.2, layers=1)
    optimizer, weights = optimizer_for(model, "adamw"), np.float32(np.tri(8, 16) * np.arange(1, 17))
    state = State(params_of(model), {}, optimizer(1).init(params_of(model)))
    step = jax.jit(functools.partial(train_step, model, None, optimizer, 1.0))
    batches = (Batch(BATCH.reshape(n, -1, 17), weights.reshape(n, -1, 16)) for n in (1, 4))
    whole, split = (step(state, batch, 0, 0, 0.01) for batch in batches)
    assert jax.tree.map(float, split[1]) == pytest.approx(jax.tree.map(float, whole[1]), rel=1e-5)
    for name, moment in whole[0].optimizer.items():  # after one step, these are the gradient and its square
        np.testing.assert_allclose(split[0].optimizer[name], moment, atol=1e-7)


def test_the_loss_is_a_weighted_mean():
    model, weights = random_model(), np.float32([[[0, 0, 1, 3] + [0] * 12]])
    loss, _ = jax.jit(objective)(model, None, BATCH[:1], shares_of(weights, 1)[0], None)
    third, fourth = (-next_logprobs(model, BATCH[0, :n])[BATCH[0, n]] for n in (3, 4))
    assert loss == pytest.approx((third + 3 * fourth) / 4, rel=1e-5)


def test_a_step_of_adamw_is_optaxs_with_clipping_and_no_decay_on_norms_or_biases():
    model, batch = random_model(layers=1), Batch(jnp.array(BATCH[None]), jnp.ones((1, 8, 16)))
    weights, ours = params_of(model), optimizer_for(model, "adamw")
    decayed = {name: "weight" in name and "ln_" not in name for name in weights}
    theirs = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, b2=0.95, weight_decay=0.1, mask=decayed))

    def loss(weights):
        logits = assemble(model.config, weights)(BATCH[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, BATCH[:, 1:]).mean()

    @jax.jit
    def both(mine, expected, their_state, step):
        updates, their_state = theirs.update(jax.grad(loss)(expected), their_state, expected)
        return (
            train_step(model, None, ours, 0.1, mine, batch, step, 0, 0.01)[0],
            optax.apply_updates(expected, updates),
            their_state,
        )

    states = State(weights, {}, ours(1).init(weights)), weights, theirs.init(weights)
    for step in range(2):
        states = both(*states, step)
    for name, expected in states[1].items():
        assert np.median(np.abs(states[0].trainable[name] - expected)) < 1e-6, name  # Adam magnifies a gradient of 0
        np.testing.assert_allclose(states[0].optimizer[f"momentum.{name}"], states[2][1][0].mu[name], atol=1e-7)


@pytest.mark.parametrize("steps", [1, 2, 1000])
def test_the_rate_warms_up_and_decays_but_is_never_zero(steps):
    config = resolve(TrainConfig(steps=steps, learning_rate=2.0))
    rates = np.array([learning_rate(config, step) for step in range(steps)])
    assert rates.min() > 0 and rates.max() == 2
    assert steps < 1000 or max(rates[0], rates[-1]) < 0.05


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
    assert "--init does not open" in caplog.text
    for name, before in params_of(base.model).items():
        np.testing.assert_array_equal(tuned[name], before)
    assert all(".future." in name for name in native.read_optimizer(runs.step_folder(tmp_path / "run", 30)))
    assert result.validation.loss < perplexity(base, PROSE[-800:]).loss - 1


def test_a_second_seed_compiles_nothing(prose, tmp_path):
    config, lowered = TrainConfig(data=prose, out=tmp_path / "a", **SMALL), []
    train(config)

    def listen(event, *_, **__):
        lowered.extend([event] * ("mlir" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    train(replace(config, out=tmp_path / "b", seed=1, learning_rate=0.02, steps=10))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not lowered
