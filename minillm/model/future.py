"""A mix of every layer, optional blocks that change the next token's prediction, and heads that see further.

Unlike attention's heads, each of these predicts one more token, as in Medusa and EAGLE.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm.model.arithmetic import matmul
from minillm.model.config import ModelConfig
from minillm.model.layers import DropoutRng, Hidden, KVCache, Linear, Positions, norm, run_blocks, standardize

Activations = TypeVar("Activations", bound=Any)  # gpt.py's, which imports this file
DepthWeights = Float[Array, "batch time depth"]
DRAFT_VOCABULARY = 4096  # BPE numbers its tokens from common to rare. These are nine in ten of GPT-2's greedy choices.


class FutureEncoder(nnx.Module):
    """With blocks, it mixes the layers once, for them. With none it only drafts, and each head has a mix of its own."""

    def __init__(self, config: ModelConfig, block: Callable[[ModelConfig, nnx.Rngs], nnx.Module], rngs: nnx.Rngs):
        assert config.future
        self.h = nnx.List([block(config, rngs) for _ in range(config.future.layers)])
        if self.h:
            self.ln_f = norm(config)
            self.fc_out = Linear(config.width, config.width, config, rngs, zero_init=True)  # at first it adds nothing
        self.heads = nnx.List([Head(config, rngs, mixes=not self.h) for _ in range(config.lookahead - 1)])
        self.mix = DepthMix(config, rngs) if self.h and config.future.input == "all" else None
        self.config = config

    def __call__(
        self, trunk: Activations, kept: list[KVCache], positions: Positions, caches: list | None, rng: DropoutRng
    ) -> tuple[Activations, list[KVCache]]:
        """Adds the blocks' output to the trunk's final hidden state, and their KV caches to those that it `kept`."""
        if not self.h:
            return trunk, kept
        states = trunk.hidden_states
        x, weights = self.mix(states) if self.mix else (standardize(states[-1]), _all_on_the_last(states))
        x, caches = x.astype(states[-1].dtype), caches and caches[len(kept) :]
        outputs, caches = run_blocks(self.h, x, positions, caches, rng, self.config)
        output = self.fc_out(self.ln_f(outputs[-1]))
        return replace(
            trunk, features=trunk.features + output, depth_weights=weights, encoder_output=output
        ), kept + caches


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
        return jnp.asarray(mix), _all_on_the_last(states) if self.last_only else weights


def _all_on_the_last(states: list[Array]) -> DepthWeights:
    return jnp.zeros((*states[-1].shape[:2], len(states))).at[..., -1].set(1)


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


class MultiTokenPrediction:
    """The methods of GPT that use those heads."""

    def look_ahead(self: Any, head: int, features: Array, tokens: Array, states: Sequence[Array] = ()) -> Array:
        """Given the hidden state that predicted `tokens`, the one that predicts the tokens after them."""
        return self.future.heads[head](features, self.wte(tokens), list(states))

    def draft_logits(self: Any, features: Array) -> Array:
        """A head's logits. One that only drafts chooses among the commonest tokens, which is much quicker."""
        if self.config.drafts_only:
            return matmul(features, self.output_matrix[:DRAFT_VOCABULARY].T, self.config.dtype, transposed=True)
        return self.logits(features)

    def guess_ahead(self: Any, activations: Any) -> tuple[Array, ...]:
        """The final hidden state, then each head's, which builds on the likeliest guess of the one before."""
        ahead = [activations.features]
        for head in range(self.config.lookahead - 1):
            logits = self.draft_logits(ahead[-1]) if head else self.logits(ahead[-1])
            ahead.append(self.look_ahead(head, ahead[-1], logits.argmax(-1), activations.hidden_states))
        return tuple(ahead)

    def _with_guesses(self: Any, activations: Activations) -> Activations:
        """For `inspect`. Without blocks, the weights over depth are the first head's."""
        if self.config.drafts_only:
            activations = replace(activations, depth_weights=self.future.heads[0].mix(activations.hidden_states)[1])
        return replace(activations, future_features=self.guess_ahead(activations))
