"""Each twin equals its plain function, in values and in gradients."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BYTES, FUTURE, LLAMA, SMALL, flags, random_model
from hypothesis import given
from hypothesis import strategies as st

import minillm
from minillm import Beam, Checkpoint, Greedy, ModelConfig, generate, kernels
from minillm.decoding.decoder import for_decoding
from minillm.evaluation import packing
from minillm.kernels import attention as fast_attention
from minillm.model.attention import attention
from minillm.model.gpt import similarities
from minillm.model.loss import token_losses
from minillm.model.parts import linear
from minillm.model.weights import assemble, weights_of
from minillm.system import hardware

RNG = np.random.default_rng(0)
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return np.float32(RNG.standard_normal(shape))


def assert_twins_agree(function, config, *arrays):
    """`function(config, *arrays)` gives an array. A random projection of it stands for every gradient."""

    def value_and_gradients(config, arrays):
        value, pull_back = jax.vjp(lambda *arrays: function(config, *arrays), *arrays)
        return value, pull_back(jnp.sin(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    compiled = jax.jit(value_and_gradients, static_argnums=0)
    fast, plain = (compiled(replace(config, plain=x), arrays) for x in (False, True))
    for ours, expected in zip(jax.tree.leaves(fast), jax.tree.leaves(plain), strict=True):
        assert np.linalg.norm(ours - expected) <= TOLERANCES[config.dtype] * np.linalg.norm(expected) + 1e-6


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_products(dtype, rows):
    def both(config, x, weight, bias, table):
        return similarities(config, linear(config, x, weight, bias), table)

    assert_twins_agree(both, ModelConfig(dtype=dtype), normal(1, rows, 8), normal(8, 6), normal(6), normal(9, 6))


@pytest.mark.parametrize(
    ("time", "masked", "dtype"), [(7, True, "bfloat16"), (19, False, "float32"), (37, False, "float32")]
)
def test_attention_with_a_mask_in_spans_and_in_a_loop(monkeypatch, time, masked, dtype):
    monkeypatch.setattr(fast_attention, "SPAN", 4)
    visible = jnp.array((RNG.random((2, time, time)) < 0.5) | np.eye(time, dtype=bool)) if masked else None
    arrays = normal(2, 4, time, 8), normal(2, 2, time, 8), normal(2, 2, time, 8)
    assert_twins_agree(lambda config, *qkv: attention(config, *qkv, visible, None), ModelConfig(dtype=dtype), *arrays)


@pytest.mark.parametrize(
    ("dtype", "at_once", "multiple"), [("bfloat16", 10**9, 1), ("float32", 4000, 1), ("float32", 999, 128)]
)
def test_the_loss_whole_in_chunks_and_with_a_padded_vocabulary(monkeypatch, dtype, at_once, multiple):
    monkeypatch.setattr(hardware, "logits_at_once", lambda: at_once)
    monkeypatch.setattr(hardware, "vocabulary_multiple", lambda: multiple)
    model, features = random_model(dtype=dtype, layers=1), normal(2, 12, 16)
    best = (features @ np.array(model.output_matrix).T).argmax(-1)
    targets = jnp.array(np.where(np.arange(12) % 2, best, RNG.integers(257, size=best.shape)))

    def losses(config, table, features):
        losses, correct = token_losses(
            config, assemble(config, weights_of(model) | {"wte.weight": table}), features, targets
        )
        return losses + 10 * correct

    assert_twins_agree(losses, model.config, model.output_matrix, features)


@pytest.mark.parametrize(("dtype", "strategy"), [("float32", Beam(width=2)), ("bfloat16", Greedy())])
def test_decoding_with_transposed_matrices(dtype, strategy):
    fast, plain = (random_model(width=256, layers=1, scale=0.05, dtype=dtype, plain=x) for x in (False, True))
    assert (for_decoding(fast.config, fast, 1) is fast) == (hardware.platform() != "cpu")
    assert for_decoding(plain.config, plain, 1) is plain
    [ours], [expected] = (
        generate(Checkpoint(x, BYTES), "a b", strategy=strategy, max_new_tokens=5) for x in (fast, plain)
    )
    assert (ours.tokens, ours.logprob) == (expected.tokens, pytest.approx(expected.logprob, rel=TOLERANCES[dtype]))


def test_a_whole_model_with_remat():
    model, tokens = random_model(**LLAMA, layers=1, future=FUTURE), jnp.array(RNG.integers(257, size=(2, 9)))

    def logits(config, weights):
        return assemble(replace(config, remat=not config.plain), weights)(tokens)

    assert_twins_agree(logits, model.config, weights_of(model))


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=20), st.integers(1, 19)), min_size=1))
def test_every_packed_target_sees_exactly_its_own_tokens(cases):
    spans = [packing.Span(np.array(tokens), min(targets, len(tokens) - 1)) for tokens, targets in cases]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "ROW", 16)
        rows = packing.pack(None, spans, 32, True)
    assert sorted(number for row in rows for number in row.spans) == list(range(len(spans)))
    for row in rows:
        (positions, ends), slots = row.tree, np.arange(len(row.tokens))
        assert max(len(row.tokens), len(row.picks)) <= row.length
        for number, picks in row.spans.items():
            tokens, count = spans[number]
            for place, pick in zip(range(len(tokens) - count, len(tokens)), picks, strict=True):
                seen = (slots <= row.picks[pick]) & (row.picks[pick] < ends)
                assert [*row.tokens[seen], row.targets[pick]] == tokens[: place + 1].tolist()
                assert positions[seen].tolist() == list(range(place))


def test_a_context_that_choices_share_is_read_once():
    spans = [packing.Span(np.array([*range(600), choice, 0]), 2) for choice in range(4)]
    assert [len(row.tokens) for row in packing.pack(None, spans, 1024, True)] == [604]


def test_plain_commands_reach_no_twin(cli, prose, tmp_path):
    folder, entered, run = str(Path(kernels.__file__).parent), set(), tmp_path / "run"
    (tmp_path / "task.jsonl").write_text('{"context": "a", "continuation": "b"}')

    def twins_reached(*command):
        def watch(frame, event, _):
            if frame.f_code.co_filename.startswith(folder) and frame.f_code.co_name != "either":
                entered.add(frame.f_code.co_name)

        sys.settrace(watch)
        try:
            cli(*command)
        finally:
            sys.settrace(None)
        return entered

    assert not twins_reached("train", *flags(data=prose, out=run, **SMALL | dict(steps=2, dropout=0.0)), "--plain")
    assert not twins_reached("generate", run, "--top-k", 5, "--top-p", 0.9, "--max-new-tokens", 3, "--plain")
    assert not twins_reached("task", run, "--data", tmp_path / "task.jsonl", "--plain")
    assert not twins_reached("eval", run, "--data", prose, "--plain")
    assert not twins_reached("predict", run, "--prompt", "a", "--plain")
    assert twins_reached("generate", run, "--max-new-tokens", 3)


def test_one_module_asks_about_hardware():
    question = re.compile(r"default_backend|device_kind|compute_capability|cpuinfo|cpu_count|getaffinity|memory_stats")
    files = Path(minillm.__file__).parent.rglob("*.py")
    assert [file.name for file in files if question.search(file.read_text("utf-8"))] == ["hardware.py"]
