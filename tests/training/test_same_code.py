"""One experiment never answers for another, and a researcher's own pieces work."""

import functools
import random
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import SMALL, stored_arrays, with_attention
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minillm import (
    Attention,
    TrainConfig,
    UsageError,
    compare,
    load,
    train,
)
from minillm.checkpoint import read_arrays
from minillm.core import layers
from minillm.data import batches
from minillm.experiments.fingerprint import fingerprint
from minillm.storage import runs
from minillm.system.progress import quiet
from minillm.training import code_record
from minillm.training.make_plan import make_plan
from minillm.training.plan import OwnCode


@pytest.fixture
def config(prose, tmp_path):
    return TrainConfig(data=prose, out=tmp_path / "run", **SMALL | dict(dropout=0.0))


def z_loss(logits, targets, weight):
    z = jax.nn.logsumexp(logits, -1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses + weight * z**2, {"z": z, "right": logits.argmax(-1) == targets}


@pytest.mark.slow
def test_other_arguments_get_another_folder_and_own_metrics_reach_every_log(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, heard = replace(config, out=None, optimizer="adamw", tensorboard=True), []
    losses = [functools.partial(z_loss, weight=weight) for weight in (0.0, 0.01)]
    first, second, again = (train(config, loss=x, progress=heard.append) for x in (*losses, losses[1]))
    assert (second.run, again.run, again.resumed_from) == (first.run + "-2", second.run, 20)
    assert first.validation.loss != second.validation.loss == again.validation.loss
    with pytest.raises(UsageError, match="different code.*traced training step is different.*another out"):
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
@pytest.mark.slow
def test_an_edited_class_neither_reports_nor_resumes_the_old_run(config, dtype, caplog):
    config, slope = replace(config, optimizer="adamw", dtype=dtype, pause_at=10), [0.0]
    model = with_attention(score_mod=lambda self, scores, queries, keys: scores - slope[0] * (queries - keys))
    train(config, model=model)
    assert load(config.out, model=model) and not caplog.text
    slope[0] = 0.1
    with pytest.raises(UsageError, match="different code"):
        train(replace(config, pause_at=None), model=model)
    with pytest.raises(UsageError, match="different code: the current Variant gives different logits"):
        load(config.out, model=model)
    assert load(config.out, model=model, allow_changed_code=True)
    slope[0] = 0.0
    assert train(replace(config, pause_at=None), model=model).resumed_from == 10


def test_an_edit_of_how_the_weights_begin_is_noticed(config, monkeypatch):
    train(config := replace(config, optimizer="adamw", steps=2))
    monkeypatch.setattr(layers, "INIT_STD", 0.021)
    with pytest.raises(UsageError, match="its initialization is different"):
        train(config)


@pytest.mark.slow
def test_any_optimizer_resumes_bit_for_bit_and_another_is_refused(config, tmp_path):
    def odd(rate, b1=0.9):  # its state has a random key, bfloat16, counts, and a rate of its own
        lion = optax.inject_hyperparams(optax.lion, static_args="mu_dtype")(rate, b1=b1, mu_dtype=jnp.bfloat16)
        return optax.chain(optax.add_noise(1e-6, 0.5, jax.random.key(0)), lion)

    train(replace(config, out=tmp_path / "whole"), optimizer=odd)
    train(replace(config, pause_at=7), optimizer=odd)
    with pytest.raises(UsageError, match="different code.*--allow-changed-code"):
        train(config, optimizer=functools.partial(odd, b1=0.8))
    with pytest.raises(UsageError, match=r"different code: its .* is absent"):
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


def test_a_model_that_sees_ahead_is_refused(config):
    def attend(self, q, k, v, mask, rng):
        return Attention.attend(self, q, k, v, jnp.tri(q.shape[2], k=1, dtype=bool)[None], rng)

    with pytest.raises(UsageError, match="Variant is not causal"):
        train(config, model=with_attention(attend=attend))
    assert not config.out.exists()


def test_another_schedule_order_or_built_in_optimizer_is_another_run(config, monkeypatch):
    train(config := replace(config, optimizer="adamw", steps=2, dropout=0.1))
    training, adam = sys.modules["minillm.core.train"], optax.scale_by_adam
    for owner, name, edit, what in [
        (training, "learning_rate", lambda plan, step: plan.learning_rate, "learning rate schedule"),
        (batches, "_shuffle", lambda *_: (0, 0, 1), "batches"),
        (optax, "scale_by_adam", lambda b2: adam(b2=0.99), "traced training step"),
        (training, "dropout_rng", lambda *x, real=training.dropout_rng: real(*x)[::-1], "traced training step"),
        (training, "training_loop", lambda *x, real=training.training_loop: real(*x), "training loop"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UsageError, match=f"different code: its {what}"):
            patch.setattr(owner, name, edit)
            train(config)
    assert train(config).resumed_from == 2


@pytest.mark.slow
def test_a_device_that_rounds_a_users_products_is_not_taken_for_other_code(config):
    rounds = [False]

    def score_mod(self, scores, q_idx, kv_idx):  # as a TPU would do the user's own product
        exact = not rounds[0] or jax.config.jax_default_matmul_precision == "highest"
        return scores if exact else jax.lax.reduce_precision(scores, 8, 3)

    model = with_attention(score_mod=score_mod)
    train(config := replace(config, optimizer="adamw", pause_at=10), model=model)
    rounds[0] = True
    assert load(config.out, model=model).step and train(replace(config, pause_at=11), model=model).resumed_from == 10


def record_of(config, **own):
    return code_record.record_code(*make_plan(config, OwnCode(**own), quiet))


def small_changes(rng):
    """Each would pass a check on made-up inputs, being tiny or for one token."""
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    for _ in range(2):
        token, nudge = rng.randrange(257), 1 + rng.uniform(1e-6, 1e-5)
        table = np.where(np.arange(257) == token, nudge, 1.0)
        yield dict(loss=lambda x, y, token=token: cross_entropy(x, y) * jnp.where(y == token, 10, 1))
        yield dict(loss=lambda x, y, table=table: cross_entropy(x, y) * jax.jit(lambda y: jnp.asarray(table)[y])(y))
        yield dict(optimizer=lambda lr, nudge=nudge: optax.adamw(lr, eps=1e-8 * nudge))
        yield dict(model=with_attention(score_mod=lambda _, x, q, k, far=token: jnp.where(q - k > 99 + far, 0, x)))


def test_each_small_change_is_another_program(config):
    records = [record_of(config, **own) for own in ({}, *small_changes(random.Random(0)))]
    assert len({record["step"] for record in records}) == len(records)


@pytest.mark.slow
def test_each_pair_of_small_changes_gets_two_runs(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes, config = list(small_changes(random.Random(1))), replace(config, out=None, steps=1)
    results = [train(config, **own) for own in changes]
    assert len({result.run for result in results}) == len(changes) and not any(x.resumed_from for x in results)
    assert [train(config, **own).run for own in changes[:4]] == [result.run for result in results[:4]]


def test_names_seeds_rounding_and_the_kind_of_random_numbers_are_no_change(config):
    def first(logits, targets):
        return jax.jit(lambda x: x[..., 0])(logits) ** 2

    def second(scores, _):
        def first_of(row):
            return row[..., 0]

        scores.sum()  # never used
        return jax.jit(first_of)(scores) ** 2

    config = replace(config, dropout=0.1)
    usual = record_of(config, loss=first)
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        other = replace(config, seed=1, accumulate=2, remat=True, plain=True, shard="fsdp")
        assert record_of(other, loss=second) == usual


@pytest.mark.slow
def test_changed_code_resumes_only_on_purpose_and_is_then_no_seed_of_either(config, tmp_path):
    config = replace(config, steps=4)
    first, second = (functools.partial(optax.adam, eps=eps) for eps in (1e-8, 1e-6))
    train(replace(config, pause_at=2), optimizer=first)
    assert train(replace(config, allow_changed_code=True), optimizer=second).resumed_from == 2
    with pytest.raises(UsageError, match="different code"):  # a finished run never answers for different code
        train(replace(config, allow_changed_code=True), optimizer=first)
    for seed, optimizer in (1, first), (2, second), (3, second):
        train(replace(config, seed=seed, out=tmp_path / str(seed)), optimizer=optimizer)
    groups = compare([config.out, *(tmp_path / name for name in "123")]).groups
    assert sorted(len(group.models) for group in groups) == [1, 1, 2]


@pytest.fixture
def upgrade(monkeypatch):
    """Pretend that the libraries have new versions, under which all code traces differently."""

    def upgrade():
        monkeypatch.setattr(code_record, "fingerprint", lambda traced: "new " + fingerprint(traced))
        monkeypatch.setattr(code_record, "version", lambda _: "99")

    return upgrade


def test_after_an_upgrade_a_users_class_resumes_with_a_note_unless_it_was_edited(config, upgrade, caplog):
    slope = [0.1]
    model = with_attention(score_mod=lambda self, scores, queries, keys: scores - slope[0] * (queries - keys))
    train(replace(config, pause_at=1), model=model)
    upgrade()
    slope[0] = 0.5
    with pytest.raises(UsageError, match="different code.*different logits.*--allow-changed-code"):
        train(config, model=model)
    slope[0] = 0.1
    assert train(replace(config, pause_at=2), model=model).resumed_from == 1
    assert f"jax {jax.__version__} and 99" in caplog.text


@pytest.mark.slow
def test_seeds_from_before_and_after_an_upgrade_are_one_group_and_an_edit_is_not(
    config, tmp_path, upgrade, monkeypatch
):
    def run(seed):
        return train(replace(config, steps=2, seed=seed, out=tmp_path / str(seed))).run

    folders = [run(0), run(1)]
    upgrade()
    folders.append(run(2))
    assert [len(group.models) for group in compare(folders).groups] == [3]
    monkeypatch.setattr(jax.nn, "gelu", lambda x, approximate: jax.nn.relu(x))
    assert sorted(len(group.models) for group in compare([*folders[:2], run(3)]).groups) == [1, 2]


def test_a_run_trains_and_resumes_under_a_tpus_random_numbers(config):
    with jax.default_prng_impl("rbg"):
        train(config := replace(config, dropout=0.1, optimizer="adamw", pause_at=1))
    assert train(replace(config, pause_at=2)).resumed_from == 1
