"""Look-ahead heads for multi-token prediction, as in Medusa and EAGLE. They are unrelated to attention heads.

The GPT's final hidden state at position t predicts token t + 1. The first head takes that hidden state and the
embedding of token t + 1, and returns a hidden state that predicts token t + 2. The second head continues from there,
and so on. All of them use the GPT's own LM head.

The next token's logits do not pass through the heads, and nothing else in this folder runs them. The minillm package
uses them in two ways:

- As extra training losses, which teach the model to plan ahead (minillm/training/objectives.py).
- To draft tokens for speculative decoding (minillm/generation/speculative.py).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from .config import ModelConfig
from .future import DepthMix, FutureEncoder, LastLayer, RepeatedLastLayer
from .kv_cache import KVCache
from .layers import Activations, Linear, standardize

Model = Any  # a GPT. gpt.py imports this file, so this file cannot import the class.
# Drafting considers only the first ids, which is much faster. BPE numbers its tokens from common to rare, so these
# cover about 90% of GPT-2's greedy choices.
DRAFT_VOCABULARY = 4096


def build_future(config: ModelConfig, block_class: Callable, rngs: nnx.Rngs) -> "LookAhead | None":
    """Build the module that `config.future` describes, for `GPT.future`.

    It is an EncoderWithHeads if `layers` is above 0, a Drafter if `drafts_only` is set, and otherwise a Planner.
    """
    if config.future is None:
        return None
    all_layers = config.future.input == "all"
    if config.future.layers:
        blocks = [block_class(config, rngs) for _ in range(config.future.layers)]
        mix = DepthMix(config, nnx.Rngs(0)) if all_layers else LastLayer()  # a mix has no random initial weights
        return EncoderWithHeads(config, mix, blocks, rngs)
    if config.future.drafts_only:
        return Drafter(config, rngs, DepthMix if all_layers else RepeatedLastLayer)
    return Planner(config, rngs, DepthMix if all_layers else None)


class Head(nnx.Module):
    """One look-ahead head: a small MLP. With a `mix_class`, it also reads its own mix of the trunk's layers."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mix_class: Callable | None):
        self.mix = mix_class(config, rngs) if mix_class else None
        self.c_fc = Linear(2 * config.width, 2 * config.width, config, rngs)
        self.c_proj = Linear(2 * config.width, config.width, config, rngs)

    def __call__(self, hidden: Array, embedding: Array, states: list[Array]) -> Array:
        context = standardize(hidden) + (self.mix(states)[0] if self.mix else 0)
        x = jnp.concatenate([context, standardize(embedding)], axis=-1)
        output = self.c_proj(jax.nn.gelu(self.c_fc(x)))
        # A head without a mix only refines `hidden`. A head with a mix builds a new state from all the layers.
        return output if self.mix else hidden + output


class LookAhead(nnx.Module):
    """The base class of `GPT.future`: a chain of lookahead − 1 heads."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mix_class: Callable | None):
        self.heads = nnx.List([Head(config, rngs, mix_class) for _ in range(config.lookahead - 1)])

    def __call__(self, trunk: Activations, caches: list[KVCache], *_: object) -> tuple[Activations, list[KVCache]]:
        """The heads take no part in `GPT.forward`, so this returns its inputs."""
        return trunk, caches

    def look_ahead(self, model: Model, head: int, hidden: Array, tokens: Array, states: list[Array]) -> Array:
        """Given the hidden states that predicted `tokens`, return the hidden states that predict the following ones."""
        return self.heads[head](hidden, model.wte(tokens), states)

    def logits(self, model: Model, hidden: Array) -> Array:
        """Turn a head's hidden state into logits."""
        return model.logits(hidden)


class Planner(LookAhead):
    """Heads that are trained together with the model.

    `ranker` is for one more training loss, which asks a single hidden state to rank all the upcoming tokens in order.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, mix_class: Callable | None):
        super().__init__(config, rngs, mix_class)
        self.ranker = Linear(config.width, config.width, config, rngs)


class Drafter(LookAhead):
    """Heads that are trained to predict what a frozen model will generate, for speculative decoding."""

    def logits(self, model: Model, hidden: Array) -> Array:
        return model.kernels.matmul_transposed(hidden, model.output_matrix[:DRAFT_VOCABULARY])


class EncoderWithHeads(FutureEncoder, LookAhead):  # type: ignore[misc]
    """The future encoder, which provides `__call__`, followed by zero or more heads."""

    def __init__(self, config: ModelConfig, mix: nnx.Module, blocks: list, rngs: nnx.Rngs):
        FutureEncoder.__init__(self, config, mix, blocks, rngs)
        LookAhead.__init__(self, config, rngs, mix_class=None)
