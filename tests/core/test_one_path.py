"""The code that people read is the code that runs, and each faster branch equals the formula beside it."""

import inspect
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BYTES, FUTURE, LLAMA, first_step, random_model
from hypothesis import given
from hypothesis import strategies as st

import minillm
import minillm.training.train
from minillm import Attention, Beam, Checkpoint, Greedy, Sample, generate, perplexity, score
from minillm.core import gpt, layers, loss
from minillm.core.parameters import params_of
from minillm.evaluation import packing
from minillm.experiments.model_class import assemble
from minillm.fast import attention, kernels, weight_layout
from minillm.system import hardware

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}
EDITS = {
    "norm": (layers.LayerNorm, "__call__", "standardize(x, self.epsilon)", "jnp.tanh(9 * x)"),
    "linear": (layers.Linear, "__call__", "matmul(x.", "matmul(jnp.abs(x)."),
    "attention": (
        Attention,
        "formula",
        "mask[:, None], scores,",
        "mask[:, None], scores + positions_from_mask(mask)[1],",
    ),
    "logits": (gpt.GPT, "logits", "return self.kernels", "return 3 * self.kernels"),
    "loss": (loss, "cross_entropy", "logsumexp(logits) - ", "100 * logsumexp(logits) - 100 * "),
}


def edit(monkeypatch, owner, name, old, new):
    """As if typed into the file."""
    function = inspect.unwrap(original := getattr(owner, name))
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), names)
    for holder in owner, *(x for key, x in sys.modules.items() if key.startswith("minillm.")):
        if holder is owner or vars(holder).get(name) is original:
            monkeypatch.setattr(holder, name, names[name])


def as_written(model):
    forward = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)))
    whole = assemble(replace(model.config, plain=True), params_of(model))

    def logprobs(ids):
        padded = np.array([[*ids, *[0] * (32 - len(ids))]])
        return np.array(forward(whole, padded))[0, np.arange(len(ids) - 1), ids[1:]]

    return logprobs


@pytest.mark.parametrize("part", [x if x == "attention" else pytest.param(x, marks=pytest.mark.slow) for x in EDITS])
def test_an_edit_reaches_training_scoring_tasks_and_every_decoder(monkeypatch, caplog, part):
    """The model is wide enough, and the limits low enough, for every faster branch to be taken."""
    monkeypatch.setattr(attention, "QUERY_CHUNK", 16)
    monkeypatch.setattr(hardware, "logits_at_once", lambda: 5000)
    future = minillm.FutureConfig(layers=0, lookahead=2, drafts_only=True)
    shape = dict(width=256, layers=1, scale=0.05, positions="learned", mlp_width=8 + list(EDITS).index(part))
    model, drafter, text = (
        random_model(**shape),
        random_model(**shape, future=future),
        "the cat sat on the mat, and then",
    )
    ids, checkpoint = list(text.encode()), Checkpoint(model, BYTES)
    before = as_written(model)(ids)
    edit(monkeypatch, *EDITS[part])
    expected = as_written(model)(ids) * (100 if part == "loss" else 1)
    assert abs(expected.mean() - before.mean()) > 2e-3

    assert first_step(model, np.array([ids]))[0]["loss"] == pytest.approx(-expected.mean(), rel=1e-5)
    assert perplexity(checkpoint, text, start_token=False).loss == pytest.approx(-expected.mean(), rel=1e-5)
    shared = score(checkpoint, [(text[:7], " ran"), (text[:7], text[7:])])
    assert shared[1].logprob == pytest.approx(expected[6:].sum(), rel=1e-5)
    decoders = [dict(strategy=x) for x in (Greedy(), Sample(top_p=0.9), Beam(width=2))] + [dict(speculative=True)]
    logprobs = as_written(drafter)
    for options in decoders * (part != "loss"):
        [result] = generate(Checkpoint(drafter, BYTES), "the", max_new_tokens=6, seed=0, **options)
        assert result.logprob == pytest.approx(logprobs([*b"the", *result.tokens])[2:].sum(), rel=1e-5)
    assert not caplog.text


def test_an_edit_that_a_cache_would_get_wrong_runs_without_one(monkeypatch, caplog):
    window = "jnp.arange(time)[:, None] - jnp.arange(k.shape[2]) < 9"
    edit(monkeypatch, Attention, "formula", "jnp.where(mask[:, None],", f"jnp.where(mask[:, None] & ({window}),")
    model = random_model(mlp_width=5)
    [result] = generate(Checkpoint(model, BYTES), "the", strategy=Greedy(), max_new_tokens=20)
    assert result.logprob == pytest.approx(as_written(model)([*b"the", *result.tokens])[2:].sum(), rel=1e-5)
    assert "each step recomputes the whole window" in caplog.text


def test_an_edit_between_two_runs_in_one_process_is_not_missed(monkeypatch):
    model, rows = random_model(layers=1, mlp_width=6), np.arange(33)[None]
    before = first_step(model, rows)[0]["loss"]
    edit(monkeypatch, *EDITS["loss"])
    assert first_step(model, rows)[0]["loss"] == pytest.approx(100 * before, rel=1e-5)


def assert_same_values_and_gradients(first, second, dtype, *arrays):
    """A fixed projection of the result stands for every gradient."""

    def evaluate(function):
        def run(*arrays):
            value, pull_back = jax.vjp(function, *arrays)
            return value, pull_back(jnp.sin(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

        return jax.tree.leaves(jax.jit(run)(*arrays))

    for ours, expected in zip(evaluate(first), evaluate(second), strict=True):
        assert np.linalg.norm(ours - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected) + 1e-6


def normal(*shape):
    return np.float32(np.random.default_rng(shape).standard_normal(shape))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_matmul_in_each_arrangement(dtype, rows):
    arrays = normal(1, rows, 8), normal(8, 6)
    assert_same_values_and_gradients(
        lambda a, b: minillm.ModelConfig(dtype=dtype).kernels.matmul_transposed(a, b.T), jnp.matmul, dtype, *arrays
    )


@pytest.mark.parametrize("time", [19, 37], ids=["unrolled", "in a loop"])
def test_attention_in_spans(monkeypatch, time):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 4)
    spans, whole = (random_model(**LLAMA, plain=plain).h[0].attn for plain in (False, True))
    arrays = normal(2, 4, time, 8), normal(2, 2, time, 8), normal(2, 2, time, 8)[::-1]
    assert_same_values_and_gradients(
        *(lambda *qkv, a=a: a.attend(*qkv, None, None) for a in (spans, whole)), "float32", *arrays
    )


@pytest.mark.parametrize("at_once", [10**9, 4000, 600], ids=["whole", "in chunks", "recomputed"])
def test_the_loss_is_optaxs(monkeypatch, at_once):
    monkeypatch.setattr(hardware, "logits_at_once", lambda: at_once)
    monkeypatch.setattr(kernels, "MAX_STORED_LOGITS", 2 * at_once)
    table, hidden, config = normal(16, 257), normal(2, 12, 16), minillm.ModelConfig(width=16)
    targets = jnp.array(np.where(np.arange(12) % 2, (hidden @ table).argmax(-1), np.arange(24).reshape(2, 12)))

    def ours(table, hidden):
        def score(x, targets):
            return loss.cross_entropy(x @ table, targets) + 10 * kernels.is_argmax(x @ table, targets)

        return config.kernels.in_chunks(random_model(), score, hidden, targets)

    def theirs(table, hidden):
        logits = hidden @ table
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets) + 10 * (logits.argmax(-1) == targets)

    assert_same_values_and_gradients(ours, theirs, "float32", table, hidden)


def test_a_cpu_decodes_a_wide_model_from_transposed_matrices_unless_plain():
    fast, plain = (random_model(width=256, layers=1, scale=0.05, dtype="bfloat16", plain=x) for x in (False, True))
    assert (weight_layout.with_transposed_weights(fast, 1) is fast) == (hardware.platform() != "cpu")
    assert weight_layout.with_transposed_weights(plain, 1) is plain and not fast.h[0].mlp.c_fc.kernels.transposed
    [ours], [expected] = (
        generate(Checkpoint(x, BYTES), "a b", strategy=Greedy(), max_new_tokens=5) for x in (fast, plain)
    )
    assert (ours.tokens, ours.logprob) == (expected.tokens, pytest.approx(expected.logprob, rel=2e-2))


@pytest.mark.slow
def test_remat_changes_no_gradient():
    model, tokens = random_model(**LLAMA, layers=1, future=FUTURE), jnp.arange(18).reshape(2, 9)
    plain, recomputed = (first_step(model, np.array(tokens), remat=on)[1] for on in (False, True))
    for name, moment in plain.items():
        np.testing.assert_allclose(recomputed[name], moment, atol=1e-7)


def test_a_formula_that_spans_would_get_wrong_runs_whole(monkeypatch, caplog):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 8)
    attention._warn_once.cache_clear()
    window = "jnp.arange(time)[:, None] - jnp.arange(k.shape[2]) < 9"
    edit(monkeypatch, Attention, "formula", "jnp.where(mask[:, None],", f"jnp.where(mask[:, None] & ({window}),")
    model, text = random_model(layers=1, mlp_width=7), "the cat sat on the mat, and then"
    result = perplexity(Checkpoint(model, BYTES), text, start_token=False)
    assert result.loss == pytest.approx(-as_written(model)([*text.encode()]).mean(), rel=1e-5)
    assert "runs unoptimized" in caplog.text


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=20), st.integers(1, 19)), min_size=1))
def test_every_packed_target_sees_exactly_its_own_tokens(cases):
    spans = [packing.Span(np.array(tokens), min(targets, len(tokens) - 1)) for tokens, targets in cases]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "PACKED_LENGTH", 16)
        rows = packing.pack(spans)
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
    assert [len(row.tokens) for row in packing.pack(spans)] == [604]


def test_one_module_asks_about_hardware():
    question = re.compile(r"default_backend|device_kind|compute_capability|cpuinfo|cpu_count|getaffinity|memory_stats")
    files = Path(minillm.__file__).parent.rglob("*.py")
    assert [file.name for file in files if question.search(file.read_text("utf-8"))] == ["hardware.py"]
