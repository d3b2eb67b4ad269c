"""What a run keeps, and training longer."""

import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL, flags, stored_arrays
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minillm import (
    Corpus,
    TrainConfig,
    UsageError,
    load,
    train,
)
from minillm.core.parameters import params_of
from minillm.storage import runs


@pytest.fixture
def config(prose, tmp_path):
    return TrainConfig(data=prose, out=tmp_path / "run", **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(("pause_at", "resumed_from"), [(None, 8), (13, 8), (5, 5)])
def test_a_run_made_longer_equals_one_that_was_that_long(config, tmp_path, pause_at, resumed_from):
    config = replace(config, warm_up=0.0)  # the one part of the schedule that depends on the length
    train(replace(config, pause_at=pause_at))
    longer = train(replace(config, steps=40))
    train(replace(config, steps=40, out=tmp_path / "whole"))
    assert (longer.resumed_from, longer.step) == (resumed_from, 40)
    assert stored_arrays(config.out, 40) == stored_arrays(tmp_path / "whole", 40)
    ours, theirs = (
        [(row["step"], row["loss"]) for row in runs.read_metrics(x)] for x in (config.out, tmp_path / "whole")
    )
    assert ours == theirs and runs.saved_steps(config.out, runs.BEFORE_DECAY) == [16]
    with pytest.raises(UsageError, match="--steps was 40 and is now 20"):
        train(config)


@pytest.mark.slow
def test_training_longer_loses_neither_the_best_model_nor_the_last(tmp_path):
    def interrupt(progress):
        if progress.metrics.get("step") == 10:
            signal.raise_signal(signal.SIGINT)

    text, unlike_it = Corpus.from_texts("abc cab " * 450), Corpus.from_texts("abc cab bca " * 33)
    config = TrainConfig(data=text, val_data=unlike_it, out=tmp_path / "run", **SMALL | dict(learning_rate=0.05))
    short, last = train(config), stored_arrays(config.out, 20)
    best = params_of(load(config.out).model)["wte.weight"]
    with pytest.raises(KeyboardInterrupt):
        train(replace(config, steps=300), progress=interrupt)
    np.testing.assert_array_equal(params_of(load(config.out).model)["wte.weight"], best)

    longer = train(replace(config, steps=300))
    assert longer.validation.loss > short.validation.loss and longer.best_step == short.best_step
    np.testing.assert_array_equal(params_of(load(config.out).model)["wte.weight"], best)
    [earlier] = runs.earlier_runs(config.out)
    assert stored_arrays(earlier, 20) == last and runs.read_result(earlier)["validation"] == vars(short.validation)


def test_a_longer_run_that_does_better_is_the_one_that_opens(config):
    train(config)
    assert train(replace(config, steps=40)).best_step == load(config.out).step == 40


@pytest.mark.slow
def test_tensorboard_on_a_finished_run_writes_its_events(config):
    train(config)
    train(replace(config, tensorboard=True))
    assert len(EventAccumulator(str(config.out / runs.EVENTS)).Reload().Scalars("loss")) == 20


def test_a_run_with_no_checkpoint_before_its_decay_goes_on_from_its_last(config, caplog):
    train(config)
    shutil.rmtree(runs.step_folder(config.out, 8, runs.BEFORE_DECAY))
    with caplog.at_level("INFO", "minillm"):
        assert train(replace(config, steps=30)).resumed_from == 20
    assert "after its learning rate decay" in caplog.text


def test_kept_checkpoints_drop_their_optimizer_and_events_hold_each_step_once(cli, prose, tmp_path):
    command = "train", *flags(data=prose, out=tmp_path, **SMALL), "--tensorboard"
    cli(*command, "--keep", "all", "--pause-at", 14)
    (runs.step_folder(tmp_path, 14) / runs.WEIGHTS).write_bytes(b"")  # so steps 13 and 14 are taken twice
    cli(*command)
    folders = [runs.step_folder(tmp_path, step) for step in runs.saved_steps(tmp_path)]
    assert [(load(x).step, (x / runs.OPTIMIZER).exists()) for x in folders] == [(n, n > 12) for n in (20, 16, 12, 8, 4)]
    events = EventAccumulator(str(tmp_path / runs.EVENTS)).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 21))
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in runs.read_metrics(tmp_path)])


def test_a_kill_before_the_checkpoint_ahead_of_the_decay_does_not_lose_it(config):
    train(replace(config, pause_at=8))
    shutil.rmtree(runs.step_folder(config.out, 8, runs.BEFORE_DECAY))
    train(config)
    assert train(replace(config, steps=30)).resumed_from == 8


def test_training_on_calls_no_pruned_checkpoint_damaged(config, caplog):
    train(replace(config, keep="all"))
    assert train(replace(config, steps=30)).resumed_from == 8 and "damaged" not in caplog.text


def test_the_best_checkpoint_that_survives_takes_a_lost_ones_place(cli, tmp_path):
    text, val, run = tmp_path / "a.txt", tmp_path / "b.txt", tmp_path / "run"
    text.write_text("abc cab " * 450)
    val.write_text(bytes(range(48, 88)).decode() * 10)  # learning the one harms the other
    command = "train", *flags(data=text, val_data=val, out=run, learning_rate=0.1, **SMALL), "--json"
    best = cli(*command, "--pause-at", 16).json["best_step"]
    assert best < 16
    shutil.rmtree(runs.step_folder(run, best))
    assert "The best intact checkpoint is step" in cli("generate", run, "--max-new-tokens", 1).err
    result = cli(*command)
    assert "The best intact checkpoint" in result.err and load(run).step == result.json["best_step"] != best


def test_strays_in_a_run_are_passed_over_and_left_alone(cli, prose, tmp_path):
    command = "train", *flags(data=prose, out=tmp_path, **SMALL), "--json"
    cli(*command, "--pause-at", 7)
    (tmp_path / "step-30").mkdir()
    foreign = '{"note": "mine"}\n[1]\n{"step": "last", "loss": 1}\n{"step": 2}\n'
    with (tmp_path / runs.METRICS).open("a") as file:
        file.write(foreign)
    assert cli(*command).json["resumed_from"] == 7
    cli("plot", "runs", tmp_path, "--out", tmp_path / "curves.png")
    assert [row["step"] for row in runs.read_metrics(tmp_path)] == list(range(1, 21))
    assert foreign in (tmp_path / runs.METRICS).read_text() and (tmp_path / "step-30").is_dir()


def test_flops_and_seconds_add_up_across_a_pause(config):
    train(replace(config, pause_at=7))
    train(config)
    per_token = 6 * (12 * 16**2 + 257 * 16 + 32 * 16)
    assert [row["flops"] for row in runs.read_metrics(config.out)] == [n * 8 * 32 * per_token for n in range(1, 21)]
    seconds = runs.progress_along(config.out, "seconds")
    assert list(seconds) == list(range(1, 21)) and list(seconds.values()) == sorted(seconds.values())
