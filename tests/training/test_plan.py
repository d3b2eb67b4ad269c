"""From a user's settings to a run's."""

import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    LLAMA,
    PROSE,
    SMALL,
    flags,
    random_checkpoint,
    stored_arrays,
    write_rows,
)

from minillm import Corpus, TrainConfig, UsageError, compare, load, perplexity, save, train
from minillm.core.parameters import params_of
from minillm.data.batches import Batches
from minillm.storage import runs
from minillm.storage.runs import read_metrics
from minillm.training import make_plan
from minillm.training.plan import OwnCode


def test_bpe_never_sees_held_out_text_and_rising_validation_loss_is_reported(cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "abc cab " * 450}, {"text": "zq" * 200}])
    settings = SMALL | dict(tokenizer="bpe:300", learning_rate=0.03, out=tmp_path / "run", data=data)
    result = cli("train", *flags(**settings), "--json")
    merged = load(tmp_path / "run").tokenizer.pieces[256:-1]
    assert b" cab" in merged and not any(b"z" in piece for piece in merged)
    assert "too few distinct words for bpe:300" in result.err and "has risen from" in result.err
    assert result.json["best_step"] < 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--context 20000", "prose.txt.*fewer than the context"),
        ("--future-input last", "--lookahead"),
        ("--steps 5 --flops 1e9", "--steps and --flops"),
        ("--freeze-trunk", "--init"),
        ("--batch-size 8 --accumulate 3", "--accumulate 3"),
        ("--steps 5 --pause-at 6", "--pause-at"),
        ("--steps 5 --epochs 1", "--epochs"),
        ("--warm-up 0.5", "--decay"),
        ("--keep some", "--keep"),
        ("--width 32768 --layers 12", "GB on each device.*--width or --layers"),
        ("--width 65536 --layers 256", "GB on each device.*--width or --layers"),
        ("--tokenizer bpe:10", "--tokenizer"),
        ("--text-field body", "--text-field"),
        ("--encoding klingon", "--encoding"),
        ("--init {run} --preset tiny", "--preset"),
        ("--init {run} --layers 7", "--layers"),
        ("--init {run} --lookahead 2", "--lookahead"),
        ("--init {run} --context 64", "--context"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing_behind(cli, trained, prose, tmp_path, arguments, message):
    given = [part.format(run=trained) for part in arguments.split()]
    error = cli("train", "--data", prose, "--out", tmp_path / "run", *given, status=2).err
    assert re.search(message, error.splitlines()[-1])
    assert not (tmp_path / "run").exists()


def test_validation_uses_the_text_and_the_sample_size_that_were_given(cli, prose, tmp_path):
    (tmp_path / "val.txt").write_text(text := "zebras quiz " * 30 + PROSE[:2000], "utf-8")
    result = cli(
        "train",
        *flags(data=prose, val_data=tmp_path / "val.txt", out=tmp_path / "run", val_tokens=1, **SMALL),
        "--json",
    )
    last, whole = load(runs.step_folder(tmp_path / "run", 20)), result.json["validation"]
    assert (whole["bytes"], whole["loss"]) == (len(text.encode()), pytest.approx(perplexity(last, text).loss))
    assert read_metrics(tmp_path / "run")[-1]["val_loss"] == pytest.approx(perplexity(last, text[:32]).loss)
    share = 20 * 8 / ((len(PROSE.encode()) + 1) // 32 - 1)
    assert result.json["epochs"] == share and f"20 steps = {share:.2g} epochs of" in result.err


@pytest.fixture
def config(prose, tmp_path):
    return TrainConfig(data=prose, out=tmp_path / "run", **SMALL)


def test_tuning_on_the_same_text_meets_new_batches(config, tmp_path, monkeypatch):
    seen, at = [], Batches.at
    monkeypatch.setattr(Batches, "at", lambda self, step: seen.append(self) or at(self, step))
    train(replace(config, steps=1))
    first = set(at(seen[-1], 0)[0][:, 0])
    settings = {name: SMALL[name] for name in ("batch_size", "dropout")}
    train(TrainConfig(data=config.data, init=config.out, out=tmp_path / "tuned", steps=1, optimizer="muon", **settings))
    second = set(at(seen[-1], 0)[0][:, 0])
    assert len(first) == len(second) == 8 and not first & second


def test_epochs_become_steps_and_the_reported_flags_repeat_the_run(cli, config, tmp_path):
    result, per_epoch = train(replace(config, steps=None, epochs=0.5)), len(PROSE[: -(len(PROSE) // 10)].encode()) // 32
    assert abs(result.step - per_epoch / 2 / 8) <= 1 and 0.5 <= result.epochs < 0.54
    cli("train", *result.flags, "--out", tmp_path / "again")
    assert stored_arrays(tmp_path / "again", result.step) == stored_arrays(config.out, result.step)
    assert train(replace(config, steps=None, epochs=1)).resumed_from > 0


@pytest.mark.slow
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


def test_a_long_llama_is_tuned_at_a_context_that_fits_its_pairs(cli, tmp_path):
    save(random_checkpoint(**LLAMA, layers=1, context=8192), tmp_path / "base")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": x * 100, "completion": "b" * 50} for x in "acde"])
    result = cli("train", *flags(data=data, init=tmp_path / "base", steps=1, out=tmp_path / "run"), "--json")
    assert "The context is 152" in result.err and "exceed" not in result.err
    assert result.json["validation"]["window"] == 152 and "whereas `eval` would use 8,192" in result.err


@pytest.mark.slow
def test_a_new_model_fits_its_longest_pair_unless_told_or_past_the_limit(cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "q" * n, "completion": "a" * 70} for n in (3, 9, 12, 20)])
    command = "train", *flags(data=data, preset="micro", tokenizer="bytes", steps=1), "--json", "--out"
    assert cli(*command, tmp_path / "a").json["validation"]["window"] == 96 == load(tmp_path / "a").model.config.context
    assert runs.read_metrics(tmp_path / "a")[0]["tokens"] == 3 * 71  # each training example once
    write_rows(data, [{"prompt": "q", "completion": "a" * 5000}, {"prompt": "r", "completion": "b"}])
    assert "5,001 tokens, and at most 4,096 fit" in cli(*command, tmp_path / "b", status=2).err
    assert "1 of 1 examples exceed the context of 96" in cli(*command, tmp_path / "b", "--context", 96).err


@pytest.mark.parametrize(("rows", "steps"), [(33, 24), (400, 200)])
def test_tuning_takes_three_passes_and_at_most_200_steps(tmp_path, rows, steps):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": str(n), "completion": "a"} for n in range(rows)])
    config = TrainConfig(data=data, init=random_checkpoint(layers=1), out=tmp_path / "run", pause_at=1)
    assert train(config).steps == steps


@pytest.mark.slow
def test_a_tuned_model_is_validated_only_on_what_its_base_held_out(config, prose, tmp_path):
    base = train(replace(config, hold_out=100, steps=1))
    tuning = TrainConfig(data=prose, init=base.run, out=tmp_path / "tuned", steps=1, batch_size=8)
    assert train(tuning).validation.bytes == base.validation.bytes < 110
    assert train(replace(tuning, init=load(base.run), out=tmp_path / "live")).validation.bytes == base.validation.bytes
    (tmp_path / "val.txt").write_text("some other words " * 9)
    whole = train(replace(config, val_data=tmp_path / "val.txt", out=tmp_path / "whole", steps=1))
    with pytest.raises(UsageError, match="trained on all of .*--val-data"):
        train(replace(tuning, init=whole.run, out=tmp_path / "leaky"))


def test_flops_set_the_steps_and_reach_the_result_and_compare(config):
    per_step = 8 * 32 * 6 * (12 * 16**2 + 257 * 16 + 32 * 16)
    result = train(replace(config, steps=None, flops=20.2 * per_step))
    assert (result.step, result.tokens, result.flops) == (20, 20 * 8 * 32, 20 * per_step)
    assert compare([result.run]).models[0].flops == result.flops


def test_texts_and_a_model_in_memory_train_and_resume_like_files(tmp_path):
    base, texts = random_checkpoint(layers=1), [PROSE[:3000], PROSE[3000:4000]]
    before = {name: np.array(x) for name, x in params_of(base.model).items()}
    data, val_data = (Corpus.from_texts([text]) for text in texts)
    config = TrainConfig(data=data, val_data=val_data, init=base, out=tmp_path / "a", steps=6, batch_size=8)
    train(replace(config, pause_at=3))
    assert train(config).resumed_from == 3
    np.testing.assert_equal({name: np.array(x) for name, x in params_of(base.model).items()}, before)
    save(base, tmp_path / "base")
    for name, text in zip("tv", texts, strict=True):
        (tmp_path / name).write_text(text, "utf-8")
    train(replace(config, data=tmp_path / "t", val_data=tmp_path / "v", init=tmp_path / "base", out=tmp_path / "b"))
    assert stored_arrays(tmp_path / "a", 6) == stored_arrays(tmp_path / "b", 6)
    for wrong, remedy in (texts, "Corpus.from_texts"), ([{"text": "a"}], "Corpus.from_rows"):
        with pytest.raises(UsageError, match=remedy):
            train(replace(config, data=wrong))


def test_the_base_model_is_released_once_the_plan_is_made(trained, prose, monkeypatch):
    base = load(trained)
    alive = weakref.ref(base)
    monkeypatch.setattr(make_plan, "_load_base", lambda *_: alive())
    gc.disable()  # a reference cycle would keep a copy of the weights in memory for an unpredictable time
    try:
        make_plan.make_plan(TrainConfig(data=prose, init=trained, steps=1), OwnCode(), lambda _: None)
        del base
        assert alive() is None
    finally:
        gc.enable()
