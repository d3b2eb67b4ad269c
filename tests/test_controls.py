"""Training longer, and the usual controls."""

import shutil
from dataclasses import replace

import pytest
from helpers import PROSE, SMALL, flags, stored_arrays
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minillm import TrainConfig, UsageError, load, train
from minillm.storage import runs
from minillm.text.batches import Batches


@pytest.fixture
def config(prose, tmp_path):
    return TrainConfig(data=prose, out=tmp_path / "run", **SMALL)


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


def test_a_finished_run_stays_whole_until_the_longer_one_has_saved(config):
    def crash(progress):
        if progress.metrics.get("step") == 12:
            raise MemoryError

    finished, before = train(config), (stored_arrays(config.out, 20), runs.read_metrics(config.out))
    with pytest.raises(Exception, match="out of memory"):
        train(replace(config, steps=100), progress=crash)
    assert (stored_arrays(config.out, 20), runs.read_metrics(config.out)) == before
    assert load(config.out).step == 20 and train(config).validation == finished.validation
    assert train(replace(config, steps=100, pause_at=20)).resumed_from == 8
    assert not runs.read_result(config.out) and load(config.out).step == 20
    assert stored_arrays(config.out, 20) != before[0]


def test_a_run_with_no_checkpoint_before_its_decay_goes_on_from_its_last(config, caplog):
    train(config)
    shutil.rmtree(runs.step_folder(config.out, 8, runs.BEFORE_DECAY))
    with caplog.at_level("INFO", "minillm"):
        assert train(replace(config, steps=30)).resumed_from == 20
    assert "had already decayed" in caplog.text


def test_tuning_on_the_same_text_meets_new_batches(config, tmp_path, monkeypatch):
    seen, at = [], Batches.at
    monkeypatch.setattr(Batches, "at", lambda self, step: seen.append(self) or at(self, step))
    train(replace(config, steps=1))
    first = set(at(seen[-1], 0)[0])
    settings = {name: SMALL[name] for name in ("batch_size", "dropout")}
    train(TrainConfig(data=config.data, init=config.out, out=tmp_path / "tuned", steps=1, optimizer="muon", **settings))
    second = set(at(seen[-1], 0)[0])
    assert len(first) == len(second) == 8 and not first & second


def test_epochs_become_steps_and_the_reported_flags_repeat_the_run(cli, config, tmp_path):
    result, per_epoch = train(replace(config, steps=None, epochs=0.5)), len(PROSE[: -(len(PROSE) // 10)].encode()) // 32
    assert abs(result.step - per_epoch / 2 / 8) <= 1 and 0.5 <= result.epochs < 0.54
    cli("train", *result.flags, "--out", tmp_path / "again")
    assert stored_arrays(tmp_path / "again", result.step) == stored_arrays(config.out, result.step)
    assert train(replace(config, steps=None, epochs=1)).resumed_from > 0


def test_each_control_acts_and_is_recorded(config, tmp_path):
    heard = []
    usual = train(config, progress=heard.append).validation.loss
    assert [dict(now.metrics) for now in heard if now.task == "Training"] == runs.read_metrics(config.out)
    for name, value in dict(weight_decay=5.0, clip=0.0, decay=0.25).items():
        assert train(replace(config, out=tmp_path / name, **{name: value})).validation.loss != usual
        assert runs.read_header(runs.step_folder(tmp_path / name, 20))["training"]["settings"][name] == value
    rows = runs.read_metrics(tmp_path / "decay")
    assert [row["learning_rate"] for row in rows[14:]] == pytest.approx([0.01, 0.01, 0.008, 0.006, 0.004, 0.002])
    assert rows[-1]["tokens"] == 20 * 8 * 32 and all(0.01 < row["gradient_norm"] < 100 for row in rows)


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
