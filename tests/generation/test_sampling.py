import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_checkpoint
from hypothesis import given
from hypothesis import strategies as st

from minillm import Beam, Sample, UsageError
from minillm.core import sampling
from minillm.core.penalties import no_repeat_ngram, repetition_penalty
from minillm.core.sampling import sample
from minillm.generation.generate import decoding_config
from minillm.generation.options import Options

apply = jax.jit(sampling.apply_filters)


def filtered(probabilities, **settings):
    config = decoding_config(random_checkpoint(), Options(Sample(**settings)))
    return np.array(jax.nn.softmax(apply(config, jnp.log(jnp.array([probabilities])))[0]))


def test_draws_follow_the_distribution_across_a_large_vocabulary():
    chances, count = {3: 0.3, 200: 0.1, 300: 0.35, 699: 0.25}, 4000
    scores = jnp.full(700, -jnp.inf).at[jnp.array(list(chances))].set(jnp.log(jnp.array(list(chances.values()))))
    drawn = np.array(jax.jit(jax.vmap(sample, (None, 0)))(scores, jax.random.split(jax.random.key(0), count)))
    assert {token: np.mean(drawn == token) for token in chances} == pytest.approx(chances, abs=0.03)


def test_temperature_divides_log_probabilities():
    np.testing.assert_allclose(filtered([0.1, 0.2, 0.3, 0.4], temperature=2), [0.163, 0.230, 0.282, 0.325], atol=5e-4)


@pytest.mark.parametrize(("p", "kept"), [(0.74, 2), (0.76, 3), (1, 4), (1e-9, 1), (1e-60, 1)])
def test_top_p_keeps_only_as_much_of_a_tie_as_it_needs(p, kept):
    assert np.flatnonzero(filtered([0.5, 0.25, 0.125, 0.125], top_p=p)).tolist() == list(range(kept))


@given(
    counts=st.lists(st.integers(1, 6), min_size=12, max_size=12),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    top_k=st.none() | st.integers(1, 20),
    top_p=st.sampled_from([None, 0.1013, 0.5013, 0.9013, 1.0]),
    min_p=st.sampled_from([None, 0.0, 0.31, 0.71, 1.0]),
)
def test_filters_keep_what_sorting_would(counts, temperature, top_k, top_p, min_p):
    weights = np.array(counts) ** (1 / temperature)
    order = np.argsort(-weights, kind="stable")[:top_k]
    order = order[np.cumsum(weights[order]) - weights[order] < (top_p or 1) * weights[order].sum()]
    order = order[weights[order] >= (min_p or 0) * weights.max()]
    expected = np.where(np.isin(np.arange(12), order), weights, 0) / weights[order].sum()
    result = filtered(counts, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("k", [1, 3, 4, 7, 8, 12])
def test_shortlists_keep_what_a_full_sort_would(k):
    logprobs = jnp.array(np.random.default_rng(k).standard_normal((2, 12)), jnp.float32)
    short, full = (sampling.keep_most_likely(logprobs, lambda x: jnp.arange(x.shape[-1]) < k, x) for x in ((3, 7), ()))
    assert np.array_equal(short, full) and np.isfinite(full).sum() == 2 * k


def test_the_repetition_penalty_acts_once_and_ignores_padding():
    result = repetition_penalty(jnp.array([[4.0, -4, 4, 4]]), jnp.array([[0, 0, 1, 3]]), jnp.array([3]), 2.0)
    assert result.tolist() == [[2, -8, 4, 4]]


@given(st.lists(st.integers(0, 2), min_size=10, max_size=10), st.integers(1, 10), st.integers(1, 4))
def test_no_repeat_removes_exactly_the_repeats(buffer, length, n):
    tokens = buffer[:length]
    seen = {tuple(tokens[i : i + n]) for i in range(length - n + 1)}
    result = no_repeat_ngram(jnp.zeros((1, 4)), jnp.array([buffer]), jnp.array([length]), n, 3)
    assert np.isinf(result[0]).tolist() == [(*tokens, token)[-n:] in seen for token in range(4)]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Sample, "temperature", -1),
        (Sample, "temperature", float("nan")),
        (Sample, "top_k", 0),
        (Sample, "top_k", 1.5),
        (Sample, "top_p", 0),
        (Sample, "top_p", 1.1),
        (Sample, "min_p", 2),
        (Beam, "width", 0),
        (Beam, "length_penalty", float("inf")),
    ],
)
def test_values_out_of_range_are_refused_by_name(kind, name, value):
    with pytest.raises(UsageError, match=name):
        kind(**{name: value})
