"""Heads that only guess ahead."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import LLAMA, PROSE, SMALL, flags, forward, random_checkpoint, stored_arrays, write_rows

from minillm import FutureConfig, Greedy, Sample, TrainConfig, UsageError, export, generate, load, save, train
from minillm.core import heads
from minillm.core.parameters import params_of
from minillm.experiments.model_class import assemble
from minillm.fast.weight_layout import with_int8_heads
from minillm.generation import speculative

DRAFTER = FutureConfig(layers=0, lookahead=4, drafts_only=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, prose):
    folder, settings = tmp_path_factory.mktemp("drafts"), dict(width=32, steps=200, dropout=0.0, learning_rate=0.01)
    base = train(TrainConfig(data=prose, out=folder / "base", **SMALL | settings))
    config = TrainConfig(data=prose, out=folder / "run", init=base.run, drafts_only=True, learning_rate=0.01, steps=200)
    return base, train(config)


def test_the_model_its_perplexity_and_its_export_stay_exactly_as_they_were(runs, tmp_path):
    base, drafting = (load(result.run) for result in runs)
    tokens = np.array([base.tokenizer.encode(PROSE)[:32]])
    np.testing.assert_array_equal(forward(drafting.model, tokens), forward(base.model, tokens))
    assert runs[1].validation == runs[0].validation
    export(base, tmp_path / "a")
    export(drafting, tmp_path / "b")
    assert all(file.read_bytes() == (tmp_path / "b" / file.name).read_bytes() for file in (tmp_path / "a").iterdir())


@pytest.mark.parametrize("options", [dict(strategy=Greedy()), dict(strategy=Sample(temperature=0.7), seed=3)])
def test_trained_heads_guess_well_and_change_no_token(runs, options):
    assert min(runs[1].drafts.accuracy) > 0.7 and runs[1].drafts.tokens_per_pass > 3
    model, prompts = load(runs[1].run), ["the cat", "we"]
    plain, fast = (generate(model, prompts, max_new_tokens=24, speculative=on, **options) for on in (False, True))
    assert [c.tokens for c in fast] == [c.tokens for c in plain] and min(c.tokens_per_pass for c in fast) > 2


@pytest.mark.slow
def test_heads_learn_the_models_predictions_and_not_the_texts(cli, prose, tmp_path):
    """A random model never predicts the text, so heads that learned the text would never agree with it."""
    save(random_checkpoint(layers=1, **LLAMA), tmp_path / "base")
    settings = flags(data=prose, init=tmp_path / "base", steps=150, lookahead=2, learning_rate=0.02, eval_every=150)
    command = "train", *settings, "--drafts-only", "--out"
    assert cli(*command, tmp_path / "a", "--json").json["drafts"]["accuracy"][0] > 0.3
    cli(*command, tmp_path / "b", "--pause-at", 70)
    assert "tokens per forward pass" in cli(*command, tmp_path / "b").out
    assert stored_arrays(tmp_path / "a", 150) == stored_arrays(tmp_path / "b", 150)


def test_a_loop_is_copied_even_from_outside_the_draft_vocabulary(monkeypatch):
    monkeypatch.setattr(heads, "DRAFT_VOCABULARY", 1)
    model = random_checkpoint(layers=1, future=DRAFTER, context=128, scale=0.1)
    plain, fast = (generate(model, "ab", strategy=Greedy(), speculative=on)[0] for on in (False, True))
    looping = plain.tokens[-2 * speculative.LOOKUP :]
    assert bytes(looping) in bytes(plain.tokens[:50]) and 0 not in looping
    assert fast.tokens == plain.tokens and fast.tokens_per_pass > 2


def test_ordinary_tuning_leaves_stale_heads_behind_and_a_predicting_encoder_is_refused(runs, trained, prose, tmp_path):
    assert load(train(TrainConfig(data=prose, init=runs[1].run, steps=1, out=tmp_path / "a")).run).model.future is None
    with pytest.raises(UsageError, match="already has a future encoder"):
        train(TrainConfig(data=prose, init=trained, drafts_only=True, out=tmp_path / "b"))


@pytest.mark.slow
def test_heads_on_an_ordinary_trunk_draft_and_leave_a_model_that_exports(cli, prose, tmp_path):
    settings = SMALL | dict(width=32, steps=200, dropout=0.0, learning_rate=0.01, lookahead=3)
    assert "Draft accuracy" in cli("train", *flags(data=prose, out=tmp_path / "run", **settings)).out
    assert "tokens per forward pass" in cli("generate", tmp_path / "run", "--speculative").err
    checkpoint = load(tmp_path / "run")
    export(checkpoint, tmp_path / "hf")
    tokens = np.array([checkpoint.tokenizer.encode(PROSE)[:32]])
    np.testing.assert_allclose(
        forward(load(tmp_path / "hf").model, tokens), forward(checkpoint.model, tokens), atol=1e-4
    )
    plain, fast = (generate(checkpoint, "the", strategy=Greedy(), speculative=on)[0] for on in (False, True))
    assert fast.tokens == plain.tokens and fast.tokens_per_pass > 2


@pytest.mark.slow
def test_a_drafter_is_validated_on_answers_alone(tmp_path):
    """With attention silenced, what a head makes of an answer does not depend on the question."""
    base = random_checkpoint(layers=1, context=64)
    silenced = {name: x * ("attn.c_proj" not in name) for name, x in params_of(base.model).items()}
    base = replace(base, model=assemble(base.model.config, silenced))
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "abc:", "completion": "the answer"}])
    losses = []
    for prompt in "xy:", "a far longer question than that:":
        held_out = write_rows(tmp_path / "b.jsonl", [{"prompt": "z" + prompt[:-1] + "::::", "completion": "so it is"}])
        config = TrainConfig(data=data, val_data=held_out, init=base, drafts_only=True, steps=1, context=64)
        losses.append(train(replace(config, out=tmp_path / str(len(prompt)))).drafts.loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_wide_models_rounded_heads_guess_as_the_exact_ones_do():
    model, hidden = (
        random_checkpoint(width=256, layers=1, scale=0.05, future=DRAFTER).model,
        jax.numpy.eye(256)[None, :9],
    )

    def draft(model, table):
        ahead = model.future.look_ahead(model, 0, hidden, jax.numpy.arange(9)[None], [hidden] * 2)
        return model.kernels.matmul_transposed(ahead, table)

    exact, rounded = jax.jit(draft)(model, model.output_matrix), jax.jit(draft)(*with_int8_heads(model))
    assert np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()
    assert jax.default_backend() != "cpu" or np.abs(rounded - exact).max() > 1e-5
