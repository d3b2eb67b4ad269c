"""The future encoder: heads that see further than the next token, a mix of every layer, and optional blocks.

Unlike attention's heads, each of these predicts one more token, as in Medusa and EAGLE. docs/future.md explains them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm.model.arithmetic import matmul
from minillm.model.config import ModelConfig
from minillm.model.layers import (
    Activations,
    DropoutRng,
    Embedding,
    Hidden,
    KVCache,
    Linear,
    Positions,
    fold_in,
    norm,
    standardize,
)

DepthWeights = Float[Array, "batch time depth"]
DRAFT_VOCABULARY = 4096  # BPE numbers its tokens from common to rare. These are nine in ten of GPT-2's greedy choices.


@runtime_checkable
class Trunk(Protocol):
    """What the heads borrow from their GPT."""

    config: ModelConfig
    wte: Embedding

    @property
    def output_matrix(self) -> Array: ...

    def logits(self, features: Array) -> Array: ...


def build(config: ModelConfig, block: Callable, rngs: nnx.Rngs) -> "LookAhead | None":
    if config.future is None:
        return None
    if config.future.layers:
        return FutureEncoder(config, [block(config, rngs) for _ in range(config.future.layers)], rngs)
    if config.future.drafts_only:
        return Drafter(config, rngs, mixes=True)
    return Planner(config, rngs, mixes=config.future.input == "all")


class LookAhead(nnx.Module):
    """Heads on an ordinary trunk. They leave the next token's path as it is."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mixes: bool):
        self.heads = nnx.List([Head(config, rngs, mixes) for _ in range(config.lookahead - 1)])

    def __call__(
        self, trunk: Activations, kept: list[KVCache], positions: Positions, caches: list | None, rng: DropoutRng
    ) -> tuple[Activations, list[KVCache]]:
        return trunk, kept

    def look_ahead(self, model: Trunk, head: int, hidden: Array, tokens: Array, states: Sequence[Array]) -> Array:
        """Given the hidden state that predicted `tokens`, the one that predicts the tokens after them."""
        return self.heads[head](hidden, model.wte(tokens), list(states))

    def logits(self, model: Trunk, hidden: Array) -> Array:
        return model.logits(hidden)

    def guess(self, model: Trunk, trunk: Activations) -> Activations:
        """Adds each head's hidden state, which builds on the likeliest guess of the one before."""
        ahead = [trunk.features]
        for head in range(len(self.heads)):
            logits = self.logits(model, ahead[-1]) if head else model.logits(ahead[-1])
            ahead.append(self.look_ahead(model, head, ahead[-1], logits.argmax(-1), trunk.hidden_states))
        if trunk.depth_weights is None:
            trunk = replace(trunk, depth_weights=_read(self.heads[0].mix, trunk.hidden_states)[1])
        return replace(trunk, future_features=tuple(ahead))


class Planner(LookAhead):
    """Beside the heads, `ranker` makes a hidden state that ranks all the coming tokens. Only training reads it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mixes: bool):
        super().__init__(config, rngs, mixes)
        self.ranker = Linear(config.width, config.width, config, rngs)


class Drafter(LookAhead):
    """Heads that guess what a frozen model will say. They never learn a token that they could not draft."""

    def logits(self, model: Trunk, hidden: Array) -> Array:
        return draft_logits(hidden, model.output_matrix[:DRAFT_VOCABULARY], model.config)


def draft_logits(hidden: Array, table: Array, config: ModelConfig) -> Array:
    """From the LM head's first rows alone, which is much quicker."""
    return matmul(hidden, table.T, config.dtype, transposed=True)


class FutureEncoder(LookAhead):
    """Blocks that read a mix of the trunk's layers, and add to its final hidden state."""

    def __init__(self, config: ModelConfig, blocks: list, rngs: nnx.Rngs):
        self.h = nnx.List(blocks)
        self.ln_f = norm(config)
        self.fc_out = Linear(config.width, config.width, config, rngs, zero_init=True)  # so at first it adds nothing
        super().__init__(config, rngs, mixes=False)
        self.mix = DepthMix(config, rngs) if config.future and config.future.input == "all" else None

    def __call__(
        self, trunk: Activations, kept: list[KVCache], positions: Positions, caches: list | None, rng: DropoutRng
    ) -> tuple[Activations, list[KVCache]]:
        """The blocks' KV caches follow those that the trunk `kept`."""
        x, weights = _read(self.mix, trunk.hidden_states)
        x = x.astype(trunk.hidden_states[-1].dtype)
        for index, block in enumerate(self.h):
            x, cache = block(x, positions, caches[len(kept)] if caches else None, fold_in(rng, index))
            kept = [*kept, cache]
        output = self.fc_out(self.ln_f(x))
        return replace(trunk, features=trunk.features + output, depth_weights=weights, encoder_output=output), kept


class DepthMix(nnx.Module):
    """Attention over depth. Each token weighs its own hidden states; nothing crosses time here."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.query = Linear(config.width, config.layers + 1, config, rngs, zero_init=True)
        self.gain = nnx.Param(jnp.ones((config.layers + 1, config.width)), role="norm")
        self.last_only = config.future is not None and config.future.input == "last"

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        if self.last_only:  # the control has as many parameters, but finds the last layer in every layer's place
            states = [states[-1]] * len(states)
        states = [standardize(state) for state in states]  # their sizes differ a hundredfold in GPT-2
        weights = jax.nn.softmax(self.query(states[-1]))
        mix = sum(weights[..., depth, None] * self.gain[depth] * state for depth, state in enumerate(states))
        return jnp.asarray(mix), _read(None, states)[1] if self.last_only else weights


def _read(mix: DepthMix | None, states: list[Array]) -> tuple[Hidden, DepthWeights]:
    """Without a mix, all the weight is on the last layer."""
    if mix is not None:
        return mix(states)
    return standardize(states[-1]), jnp.zeros((*states[-1].shape[:2], len(states))).at[..., -1].set(1)


class Head(nnx.Module):
    """From the hidden state that predicts one token, and that token's embedding, makes one that predicts the next."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mixes: bool):
        self.mix = DepthMix(config, rngs) if mixes else None
        self.c_fc = Linear(2 * config.width, 2 * config.width, config, rngs)
        self.c_proj = Linear(2 * config.width, config.width, config, rngs)

    def __call__(self, hidden: Array, embedding: Array, states: list[Array]) -> Array:
        context = standardize(hidden) + (self.mix(states)[0] if self.mix else 0)
        output = self.c_proj(jax.nn.gelu(self.c_fc(jnp.concatenate([context, standardize(embedding)], axis=-1))))
        return output if self.mix else hidden + output
