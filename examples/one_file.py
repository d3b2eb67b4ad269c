"""A GPT in one file, to copy and change: the model, training, perplexity and decoding.

    python examples/one_file.py TEXT_FILE [STEPS]

It reads bytes, trains on the first nine tenths of them, writes a few texts, and scores the last tenth.
It is minillm's model without the KV cache and the fast paths, and gives the same numbers from the same weights.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

END_OF_TEXT = 256  # the one token that is no byte. `evaluate` puts it first, to predict the first byte from.
VOCABULARY = 257
BATCH_SIZE, STEPS, LEARNING_RATE = 16, 600, 0.01


@dataclass(frozen=True)
class Config:
    context: int = 64  # the most tokens that the model reads at once
    width: int = 96  # numbers in a token's vector
    heads: int = 3
    layers: int = 2
    future_layers: int = 0  # set this to 1 to add the future encoder, which mixes the outputs of all layers
    positions: str = "rope"  # or "sinusoidal"


# The model. Unless noted, an array is [batch, time, width]. The short names are those of GPT-2's own weights.
# In Flax, `parameter[...]` is the array inside a parameter.


class GPT(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.config = config
        self.wte = nnx.Param(0.02 * rngs.normal((VOCABULARY, config.width)))  # a vector for each token
        self.h = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.ln_f = LayerNorm(config.width)
        self.future = FutureEncoder(config, rngs) if config.future_layers else None

    def __call__(self, tokens: Array) -> Array:
        """From ids, [batch, time], to a score for each possible next token, [batch, time, vocabulary]."""
        x = self.wte[tokens]
        if self.config.positions == "sinusoidal":
            x = x * math.sqrt(self.config.width) + sinusoids(*x.shape[1:])  # unscaled, they would drown x
        states = [x]
        for block in self.h:
            states.append(block(states[-1]))
        features = self.ln_f(states[-1])
        if self.future is not None:
            features = features + self.future(states)
        return features @ self.wte[...].T  # a token scores high if its own vector points the same way


class Block(nnx.Module):
    """Attention lets a token read earlier ones, and the MLP works on each token alone. Both add to x."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.ln_1, self.attn = LayerNorm(config.width), Attention(config, rngs)
        self.ln_2, self.mlp = LayerNorm(config.width), MLP(config, rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.config = config
        self.c_attn = Linear(config.width, 3 * config.width, rngs)
        self.c_proj = Linear(config.width, config.width, rngs, std=0.01)

    def __call__(self, x: Array) -> Array:
        batch, time, _ = x.shape
        qkv = self.c_attn(x).reshape(batch, time, 3, self.config.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)  # each is [batch, heads, time, head size]
        if self.config.positions == "rope":
            q, k = rope(q), rope(k)
        scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1])  # [batch, heads, time, time]: each query with each key
        may_see = jnp.tri(time, dtype=bool)  # a token sees itself and those before it
        weights = jax.nn.softmax(jnp.where(may_see, scores, -jnp.inf))
        return self.c_proj((weights @ v).swapaxes(1, 2).reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.c_fc = Linear(config.width, 4 * config.width, rngs)
        self.c_proj = Linear(4 * config.width, config.width, rngs, std=0.01)

    def __call__(self, x: Array) -> Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x)))


class FutureEncoder(nnx.Module):
    """A GPT predicts from its last layer alone. This mixes all layers, and runs more blocks. It sees no later token."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.query = Linear(config.width, config.layers + 1, rngs, std=0.0)
        self.gain = nnx.Param(jnp.ones((config.layers + 1, config.width)))
        self.h = nnx.List([Block(config, rngs) for _ in range(config.future_layers)])
        self.ln_f = LayerNorm(config.width)
        self.fc_out = Linear(config.width, config.width, rngs, std=0.0)  # so at first it adds nothing

    def __call__(self, states: list[Array]) -> Array:
        """`states` are the embedding and each block's output."""
        states = [standardize(state) for state in states]
        weights = jax.nn.softmax(self.query(states[-1]))  # [batch, time, states]: each token chooses its own mix
        x = jnp.zeros_like(states[0])
        for depth, state in enumerate(states):
            x += weights[..., depth, None] * self.gain[depth] * state
        for block in self.h:
            x = block(x)
        return self.fc_out(self.ln_f(x))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, std: float = 0.02):
        self.weight = nnx.Param(std * rngs.normal((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])  # one large product is faster than a batch of small ones
        return (rows @ self.weight[...] + self.bias[...]).reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, width: int):
        self.weight, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return standardize(x) * self.weight[...] + self.bias[...]


def standardize(x: Array) -> Array:
    """Zero mean and unit variance, in each token's vector."""
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def angles(time: int, size: int) -> np.ndarray:
    """[time, size / 2]. Pair 0 turns a radian for each position, and each later pair more slowly."""
    return np.arange(time)[:, None] / 10000 ** (np.arange(0, size, 2) / size)


def sinusoids(time: int, width: int) -> np.ndarray:
    angle = angles(time, width)
    return np.stack([np.sin(angle), np.cos(angle)], axis=-1).reshape(time, width)


def rope(x: Array) -> Array:
    """Turn each pair of numbers by its angle. A query's product with a key then depends on their distance."""
    angle = angles(*x.shape[2:])
    cos, sin = np.cos(angle), np.sin(angle)
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def count_parameters(model: GPT) -> int:
    return sum(array.size for array in jax.tree.leaves(model))  # to JAX, a model is a tree of arrays


# Training. `jax.jit` compiles a function for the shapes that it is called with.


@jax.jit
def surprise(model: GPT, rows: Array) -> Array:
    """−ln p of each token but the first, given those before it: [batch, time - 1]."""
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:])


def train(model: GPT, tokens: np.ndarray, steps: int) -> GPT:
    def learning_rate(step: Any) -> Array:
        """It rises over the first 5% of the steps, and falls over the last 60%."""
        return LEARNING_RATE * jnp.minimum((step + 1) / (0.05 * steps), (steps - step) / (0.6 * steps)).clip(max=1)

    # Muon for the matrices, and Adam for the rest. optax.adamw serves too, in several times the steps.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(learning_rate, consistent_rms=0.2))
    weights, structure = jax.tree.flatten(model)  # a list of arrays, and how to make a model of them again

    @jax.jit
    def train_step(weights: Any, opt_state: Any, rows: Array) -> tuple:
        """JAX's arrays never change, so a step returns new weights."""
        loss, grads = jax.value_and_grad(lambda x: surprise(jax.tree.unflatten(structure, x), rows).mean())(weights)
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state, loss

    opt_state, random, length = optimizer.init(weights), np.random.default_rng(0), model.config.context + 1
    for step in range(1, steps + 1):
        begins = random.integers(len(tokens) - length + 1, size=(BATCH_SIZE, 1))
        weights, opt_state, loss = train_step(weights, opt_state, tokens[begins + np.arange(length)])
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    return jax.tree.unflatten(structure, weights)


# Perplexity is exp of this loss.


def evaluate(model: GPT, text: np.ndarray) -> float:
    """The mean surprise. A window slides by half its length, and scores the tokens that no earlier one reached."""
    window = model.config.context
    tokens = np.array([END_OF_TEXT, *text] + [0] * window)  # no token sees the padding that comes after it
    nats, scored, begin = 0.0, 0, 0
    while scored < len(text):
        surprises = np.asarray(surprise(model, tokens[None, begin : begin + window + 1]))[0]
        new = surprises[scored - begin : len(text) - begin]
        nats += float(new.sum())
        scored += len(new)
        begin += window // 2
    return nats / scored


# Decoding. A strategy picks a token from the log-probabilities, with a random key if it needs one.


def greedy(logprobs: Array, key: Array) -> Array:
    return logprobs.argmax()


def top_k(logprobs: Array, key: Array, k: int = 10) -> Array:
    """Draw among the k likeliest tokens."""
    ranked, tokens = jax.lax.top_k(logprobs, k)
    return tokens[jax.random.categorical(key, ranked)]


def top_p(logprobs: Array, key: Array, p: float = 0.9) -> Array:
    """Draw among the fewest likeliest tokens whose mass reaches p: each one that has less than p before it."""
    ranked, tokens = jax.lax.top_k(logprobs, len(logprobs))
    mass_before = jnp.exp(ranked).cumsum() - jnp.exp(ranked)
    return tokens[jax.random.categorical(key, jnp.where(mass_before < p, ranked, -jnp.inf))]


@jax.jit
def next_logprobs(model: GPT, tokens: Array, length: Any) -> Array:
    """After the first `length` of `tokens`, or as many of the last of those as the context holds."""
    begin = jnp.maximum(0, length - model.config.context)
    window = tokens.take(begin + jnp.arange(model.config.context), mode="clip")
    return jax.nn.log_softmax(model(window[None])[0, length - 1 - begin])


@partial(jax.jit, static_argnames=("count", "strategy"))
def generate(model: GPT, prompt: Array, count: int, strategy: Callable, key: Array) -> Array:
    """`count` new tokens. Compiled code needs fixed shapes, so the whole text has its place from the start."""

    def step(length: Array, tokens: Array) -> Array:
        token = strategy(next_logprobs(model, tokens, length), jax.random.fold_in(key, length))
        return tokens.at[length].set(token)

    tokens = jax.lax.fori_loop(len(prompt), len(prompt) + count, step, jnp.pad(prompt, (0, count)))
    return tokens[len(prompt) :]


def beam_search(model: GPT, prompt: list[int], count: int, width: int = 4) -> list[int]:
    """In each round, add every byte to every text, and keep the `width` likeliest texts."""
    beams = [(0.0, prompt)]  # each one's total log-probability, and its tokens
    for left in range(count, 0, -1):
        grown = []
        for total, tokens in beams:
            logprobs = np.asarray(next_logprobs(model, np.pad(tokens, (0, left)), len(tokens)))
            grown += [(total + logprobs[token], [*tokens, token]) for token in range(END_OF_TEXT)]
        beams = sorted(grown, reverse=True)[:width]
    return beams[0][1][len(prompt) :]


def main(file: str, steps: int = STEPS) -> None:
    config, tokens = Config(), np.frombuffer(Path(file).read_bytes(), np.uint8).astype(np.int32)
    if len(tokens) < 2 * config.context:
        sys.exit(f"{file} is too short. Give a text of {2 * config.context} bytes or more.")
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    model = GPT(config, nnx.Rngs(0))
    print(f"{count_parameters(model):,} parameters")
    model = train(model, training, steps)

    prompt = held_out[:10]
    texts = {x.__name__: generate(model, prompt, 80, x, jax.random.key(0)).tolist() for x in (greedy, top_k, top_p)}
    texts["beam search"] = beam_search(model, prompt.tolist(), 80)
    for name, new in texts.items():
        text = bytes(token for token in [*prompt, *new] if token != END_OF_TEXT)
        print(f"{name}: {text.decode(errors='replace')!a}")

    loss = evaluate(model, held_out)
    print(f"perplexity: {math.exp(loss):.2f}")
    print(f"bits per byte: {loss / math.log(2):.3f}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not Path(sys.argv[1]).is_file() or not all(map(str.isdecimal, sys.argv[2:])):
        sys.exit("Usage: python one_file.py TEXT_FILE [STEPS]")
    main(sys.argv[1], *map(int, sys.argv[2:]))
