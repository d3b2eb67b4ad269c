"""Look-ahead heads, and which kind of future a config asks for. The encoder itself is in future.py.

Unlike attention's heads, each of these predicts one more token, as in Medusa and EAGLE. docs/future.md explains them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm.core.config import ModelConfig
from minillm.core.future import DepthMix, DepthWeights, FutureEncoder
from minillm.core.layers import Activations, Embedding, Hidden, KVCache, Linear, standardize
from minillm.fast.int8 import Int8Matrix
from minillm.fast.kernels import matmul

DRAFT_VOCABULARY = 4096  # BPE numbers its tokens from common to rare. These are nine in ten of GPT-2's greedy choices.


@runtime_checkable
class Trunk(Protocol):
    """What the heads borrow from their GPT."""

    config: ModelConfig
    wte: Embedding

    @property
    def output_matrix(self) -> Array: ...

    def logits(self, features: Array) -> Array: ...


def build_future(config: ModelConfig, block: Callable, rngs: nnx.Rngs) -> "LookAhead | None":
    if config.future is None:
        return None
    if config.future.layers:
        return EncoderWithHeads(config, [block(config, rngs) for _ in range(config.future.layers)], rngs)
    if config.future.drafts_only:
        return Drafter(config, rngs, mixes=True)
    return Planner(config, rngs, mixes=config.future.input == "all")


class Head(nnx.Module):
    """From the hidden state that predicts one token, and that token's embedding, makes one that predicts the next."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mixes: bool):
        self.mix = (DepthMix if _reads_all(config) else RepeatedLastLayer)(config, rngs) if mixes else None
        self.c_fc = Linear(2 * config.width, 2 * config.width, config, rngs)
        self.c_proj = Linear(2 * config.width, config.width, config, rngs)

    def __call__(self, hidden: Array, embedding: Array, states: list[Array]) -> Array:
        context = standardize(hidden) + (self.mix(states)[0] if self.mix else 0)
        output = self.c_proj(jax.nn.gelu(self.c_fc(jnp.concatenate([context, standardize(embedding)], axis=-1))))
        return output if self.mix else hidden + output


class LookAhead(nnx.Module):
    """Heads on an ordinary trunk. They leave the next token's path as it is."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mixes: bool):
        self.heads = nnx.List([Head(config, rngs, mixes) for _ in range(config.lookahead - 1)])

    def __call__(self, trunk: Activations, filled: list[KVCache], *_: object) -> tuple[Activations, list[KVCache]]:
        return trunk, filled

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
            mix = self.heads[0].mix or LastLayer()
            trunk = replace(trunk, depth_weights=mix(trunk.hidden_states)[1])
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


def draft_logits(hidden: Array, table: Array | Int8Matrix, config: ModelConfig) -> Array:
    """From the LM head's first rows alone, which is much quicker."""
    return matmul(hidden, table.T, config.dtype, transposed=True)


class EncoderWithHeads(FutureEncoder, LookAhead):  # type: ignore[misc]
    """The heads, if it has any, go on from the encoder's result."""

    def __init__(self, config: ModelConfig, blocks: list, rngs: nnx.Rngs):
        mix = DepthMix(config, nnx.Rngs(0)) if _reads_all(config) else LastLayer()  # a mix begins alike for any seed
        FutureEncoder.__init__(self, config, mix, blocks, rngs)
        LookAhead.__init__(self, config, rngs, mixes=False)


# --future-input last is the control: it shows what reading all layers is worth.


def _reads_all(config: ModelConfig) -> bool:
    return config.future is not None and config.future.input == "all"


class LastLayer(nnx.Module):
    """In a mix's place: all the weight is on the last layer."""

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        return standardize(states[-1]), jnp.zeros((*states[-1].shape[:2], len(states))).at[..., -1].set(1)


class RepeatedLastLayer(DepthMix):
    """It has as many parameters as a mix, but finds the last layer in every layer's place."""

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        return super().__call__([states[-1]] * len(states))[0], LastLayer()(states)[1]
