"""examples/one_file.py is the package's model, perplexity and decoding, on the same weights."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import BYTES, PROSE, forward, random_model

from examples import one_file
from minillm import Beam, Checkpoint, FutureConfig, Greedy, count_parameters, generate, perplexity
from minillm.core.parameters import params_of


def twins(positions="rope", future_layers=1):
    theirs = random_model(positions=positions, future=FutureConfig(layers=1, lookahead=1) if future_layers else None)
    weights = {re.sub(r"(?<=wte).weight|mix\.", "", name): x for name, x in params_of(theirs).items()}
    config = one_file.Config(32, 16, 2, 2, future_layers, positions)
    ours = nnx.eval_shape(lambda: one_file.GPT(config, nnx.Rngs(0)))
    for path, parameter in nnx.iter_graph(ours):
        if isinstance(parameter, nnx.Param):
            parameter.set_value(weights.pop(".".join(map(str, path))))
    assert not weights
    return ours, Checkpoint(theirs, BYTES)


@pytest.mark.parametrize(("positions", "future_layers"), [("rope", 1), ("sinusoidal", 0)])
def test_it_has_the_same_logits_and_parameters(positions, future_layers):
    ours, theirs = twins(positions, future_layers)
    tokens = np.random.default_rng(0).integers(257, size=(2, 32))
    assert np.abs(forward(ours, tokens) - forward(theirs.model, tokens)).max() < 1e-4
    assert one_file.count_parameters(ours) == count_parameters(theirs).total


@pytest.mark.parametrize("length", [5, 32, 33, 150])
def test_it_has_the_same_perplexity(length):
    (ours, theirs), text = twins(), PROSE.encode("ascii", "ignore")[:length]
    loss = one_file.evaluate(ours, np.array(list(text)))
    assert loss == pytest.approx(perplexity(theirs, text.decode()).loss, rel=1e-5)


def test_it_has_the_same_greedy_and_beam_tokens():
    (ours, theirs), prompts = twins(), ["the cat", "a dog r", "we read", "12 + 34", "Ab, cd!", "zzzzzzz"]
    greedy, beams = (generate(theirs, prompts, strategy=x, max_new_tokens=12) for x in (Greedy(), Beam(width=4)))
    for prompt, likeliest, searched in zip(map(list, map(str.encode, prompts)), greedy, beams, strict=True):
        tokens = one_file.generate(ours, np.array(prompt), 12, one_file.greedy, jax.random.key(0))
        assert tokens.tolist() == likeliest.tokens and one_file.beam_search(ours, prompt, 12) == searched.tokens
    assert [x.tokens for x in greedy] != [x.tokens for x in beams]


def test_its_filters_keep_what_they_should():
    logprobs, keys = np.log(np.float32([0.12, 0.5, 0.13, 0.25])), jax.random.split(jax.random.key(0), 200)
    for strategy in functools.partial(one_file.top_p, p=0.76), functools.partial(one_file.top_k, k=3):
        assert set(jax.vmap(strategy, (None, 0))(logprobs, keys).tolist()) == {1, 2, 3}


def test_it_is_short_and_stands_alone():
    text = Path(one_file.__file__).read_text("utf-8")
    assert len(text.splitlines()) <= 300 and not re.search(r"(import|from) minillm", text)


@pytest.mark.slow
def test_it_learns(prose, capsys):
    one_file.main(prose, 100)
    assert float(capsys.readouterr().out.splitlines()[-1].removeprefix("bits per byte: ")) < 1
