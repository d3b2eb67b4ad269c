"""`--minutes`, on a clock that the tests control. benchmarks/minutes.py measures it on a real one."""

from types import SimpleNamespace

import pytest
from helpers import SMALL, flags, stored_arrays
from hypothesis import given
from hypothesis import strategies as st

from minillm import TrainConfig
from minillm.data.corpus import CorpusStats
from minillm.errors import require
from minillm.training import minutes
from minillm.training.compiled_step import CompiledStep
from minillm.training.data_defaults import DataKind
from minillm.training.objectives import Objective
from minillm.training.presets import TUNING_EPOCHS, fill, model_config, with_defaults


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time: a second each."""
    clock, advance = SimpleNamespace(now=0.0), CompiledStep.__call__

    def slow(step_fn, *arguments):
        clock.now += 1
        metrics, step_fn.compile_seconds = advance(step_fn, *arguments), 0.0
        return metrics

    fake = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(minutes, "time", fake)
    monkeypatch.setattr("minillm.cli.main.time", fake)
    monkeypatch.setattr(minutes, "_work_per_second", lambda dtype: 1e10)
    monkeypatch.setattr(CompiledStep, "__call__", slow)
    return clock


def command(prose, out, time):
    given = {name: SMALL[name] for name in ("tokenizer", "width", "context", "batch_size", "dropout")}
    return "train", *flags(data=prose, out=out, minutes=time, **given), "--json"


@pytest.mark.slow
def test_it_fills_the_time_resumes_without_measuring_and_its_flags_repeat_it(cli, clock, prose, tmp_path, monkeypatch):
    whole = cli(*command(prose, tmp_path / "a", 1))
    steps = whole.json["step"]
    assert 40 <= clock.now <= 60 and f"--steps {steps}" in whole.err and "--width" not in whole.err
    cli(*command(prose, tmp_path / "b", 1), "--pause-at", 7)
    monkeypatch.delattr(minutes, "choose")
    monkeypatch.delattr(minutes, "steps_that_fit")
    assert cli(*command(prose, tmp_path / "b", 1)).json["resumed_from"] == 7
    cli("train", *whole.json["flags"], "--out", tmp_path / "c")
    assert all(stored_arrays(tmp_path / name, steps) == stored_arrays(tmp_path / "a", steps) for name in "bc")
    assert "started with --minutes 1" in cli(*command(prose, tmp_path / "a", 2), status=2).err
    longer = cli("train", *whole.json["flags"], "--steps", steps + 10, "--out", tmp_path / "a", "--json").json
    assert longer["resumed_from"] > 0 and longer["step"] == steps + 10
    advised = cli(*command(prose, tmp_path / "b", 1), "--steps", steps + 10)
    assert advised.json["resumed_from"] == longer["resumed_from"] and f"--steps {steps}" not in advised.err
    assert stored_arrays(tmp_path / "b", steps + 10) == stored_arrays(tmp_path / "a", steps + 10)


@pytest.mark.slow
def test_little_text_ends_early_and_says_why(cli, clock, prose, tmp_path):
    result = cli(*command(prose, tmp_path / "a", 600))
    assert "ends early" in result.err and result.json["epochs"] <= minutes.MAX_EPOCHS
    tuned = cli("train", *flags(data=prose, out=tmp_path / "b", init=tmp_path / "a", minutes=600), "--json")
    assert "ends early" in tuned.err and 2 < tuned.json["epochs"] <= TUNING_EPOCHS


@given(
    st.floats(9, 20),
    st.floats(2, 11),
    st.sampled_from([9, 30, 10**4]),
    st.fixed_dictionaries(
        {},
        optional=dict(
            heads=st.sampled_from([2, 6]),
            kv_heads=st.sampled_from([1, 2]),
            width=st.sampled_from([24, 120]),
            block=st.just("llama"),
            accumulate=st.just(3),
            context=st.just(48),
            learning_rate=st.just(0.5),
        ),
    ),
)
def test_any_time_and_text_give_a_model_that_can_be_built_and_keep_what_was_given(work, text, length, given):
    counts = {"": int(10**text) // length + 1}
    corpus = DataKind(CorpusStats(int(10**text), counts, length == 9, False, True, {}, True, set(), ""), length)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minutes, "_work_per_second", lambda dtype: 10**work / 45)
        asked = TrainConfig(minutes=1, **given)
        config = with_defaults(fill(asked, minutes.choose(asked, corpus, None, None, minutes.time.monotonic() + 60)))
    assert config.given().items() >= given.items() and model_config(config).layers >= 1


def test_more_time_buys_a_larger_model_and_less_text_a_smaller_and_more_regular_one():
    short, long, scarce = (minutes.rule(*case, TrainConfig()) for case in [(1e13, 10**9), (1e16, 10**9), (1e16, 10**5)])
    assert scarce["width"] <= short["width"] < long["width"] and short["learning_rate"] > long["learning_rate"]
    assert scarce["dropout"] > 0 == long["dropout"] and scarce["weight_decay"] > 0.5 > long["weight_decay"]


@pytest.mark.parametrize("given", [dict(heads=6), dict(width=90), dict(kv_heads=3), dict(accumulate=3)], ids=str)
def test_no_preset_stands_in_the_way_of_a_setting(cli, clock, prose, tmp_path, monkeypatch, given):
    def steps_that_fit(step_fn, *_):
        raise StopIteration(step_fn.plan)

    monkeypatch.setattr(minutes, "steps_that_fit", steps_that_fit)
    with pytest.raises((StopIteration, RuntimeError)) as reached:
        cli("train", *flags(data=prose, out=tmp_path / "a", minutes=1, tokenizer="bytes", **given))
    plan = (reached.value.__cause__ or reached.value).value
    assert plan.config.given().items() >= given.items()


def test_time_is_kept_for_validating(cli, clock, prose, tmp_path, monkeypatch):
    def slow(*arguments, loss=Objective.validate):
        clock.now += 8
        return loss(*arguments)

    monkeypatch.setattr(Objective, "validate", slow)
    cli(*command(prose, tmp_path / "a", 3))
    assert 150 <= clock.now <= 180 - 8  # the final report takes as long again, and this clock does not see it


def test_a_run_still_trains_if_validating_takes_all_the_time(cli, clock, prose, tmp_path, monkeypatch):
    def slow(*arguments, loss=Objective.validate):
        clock.now += 30
        return loss(*arguments)

    monkeypatch.setattr(Objective, "validate", slow)
    result = cli(*command(prose, tmp_path / "a", 3))
    assert result.json["step"] == 18 and "raise --minutes" in result.err  # a tenth of 180 seconds


@pytest.mark.parametrize(("given", "dtype"), [([], "bfloat16"), (["--dtype", "float32", "--no-untied"], "float32")])
def test_it_times_the_given_dtype_and_unties_only_if_allowed(cli, prose, tmp_path, monkeypatch, given, dtype):
    timed, plans = [], []
    monkeypatch.setattr("minillm.system.hardware.fastest_dtype", lambda width: "bfloat16")
    monkeypatch.setattr(minutes, "_work_per_second", lambda dtype: timed.append(dtype) or 1e8)
    monkeypatch.setattr(minutes, "steps_that_fit", lambda step_fn, *_: plans.append(step_fn.plan) or 1)
    monkeypatch.setattr("minillm.training.run.Run.open", lambda *_: require(False, "The plan is made."))
    cli("train", *flags(data=prose, out=tmp_path / "a", minutes=1), *given, status=2)
    assert timed == [dtype] and plans[0].model.untied == (not given)
