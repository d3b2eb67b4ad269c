"""An epoch has every example once and whole, with little padding."""

import random
from collections import Counter

from helpers import BYTES
from hypothesis import given
from hypothesis import strategies as st

from minillm import Corpus
from minillm.data.example_batches import MAX_SHAPES, ExampleBatches
from minillm.data.store import TokenStore
from minillm.system.progress import quiet


def epoch(texts, context, size, number=0):
    store = TokenStore.cached(Corpus.from_texts(texts), BYTES, quiet, ends=True)
    batches = ExampleBatches(store, context, size, seed=0)
    steps = batches.per_epoch // size
    for places, weights in map(batches.at, range(number * steps, (number + 1) * steps)):
        yield store.at(places), weights


@given(st.lists(st.text("abc", min_size=1, max_size=30), min_size=2, max_size=40), st.integers(1, 9), st.integers(0, 2))
def test_each_example_and_its_end_token_is_a_target_exactly_once(texts, size, number):
    found = Counter()
    for tokens, weights in epoch(texts, 32, size, number):
        assert len(tokens) == size and weights.any()
        found.update(BYTES.decode(row[: 1 + int(w.sum())]) for row, w in zip(tokens, weights, strict=True) if w.any())
    assert found == Counter(f"<|endoftext|>{text}<|endoftext|>" for text in texts)


def test_an_example_longer_than_the_context_loses_no_target():
    assert sum(weights.sum() for _, weights in epoch(["a" * 50, "b"], 8, 4)) == 51 + 2


def test_sorted_examples_of_many_lengths_need_little_padding_and_few_shapes():
    rng = random.Random(0)
    texts = sorted(("x" * round(rng.lognormvariate(2.7, 0.4)) for _ in range(4000)), key=len)
    weights = [weights for _, weights in epoch(texts, 128, 32)]
    assert sum(x.sum() for x in weights) > 0.85 * sum(x.size for x in weights)
    lengths = [x.shape[1] for x in weights]
    assert len(set(lengths)) <= MAX_SHAPES and lengths != sorted(lengths)
