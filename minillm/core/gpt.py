"""The whole forward pass, from the top down: GPT, its block, attention and the MLP. The small parts are in layers.py.

Attributes carry GPT-2's names, so its weights load as they are. Three helpers only choose how to round and what to
store: read `matmul(a, b)` as a @ b, `to_compute_dtype(x)` as x, and `remat(f, x)` as f(x). JAX has no global seed, so
dropout is handed one, `rng`, and `fold_in` derives another for each use: its numbers are only labels.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minillm.errors import require
from minillm.core import inspection
from minillm.fast import tiling
from minillm.fast.kernels import matmul, remat, to_compute_dtype
from minillm.core.config import ModelConfig
from minillm.core.heads import build_future
from minillm.core.layers import Activations, DropoutRng, Embedding, Hidden, KVCache, Linear, Mask, Positions
from minillm.core.layers import dropout, fold_in, norm, positions_in, rope, sinusoids, token_ids


class GPT(nnx.Module):
    def __init__(self, config: ModelConfig, *, key: Array):
        rngs = nnx.Rngs(key)
        self.config = config
        self.wte = Embedding(config.vocab_size, config.width, rngs, config.embedding_std)  # tokens; wpe is positions
        self.wpe = Embedding(config.context, config.width, rngs, std=0.01) if config.positions == "learned" else None
        self.h = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.ln_f = norm(config)
        self.lm_head = Embedding(config.vocab_size, config.width, rngs) if config.untied else None
        self.future = build_future(config, Block, rngs)  # None in an ordinary GPT; future.py has the encoder

    def __call__(self, tokens: Int[ArrayLike, "batch time"], *, key: Array | None = None) -> Array:
        """Next-token logits, [batch, time, vocab]. A random `key` turns dropout on."""
        tokens = token_ids(tokens, self.config.vocab_size)
        rng = None if key is None else jax.random.split(key, len(tokens))
        activations, _ = self.forward(tokens, None, None, rng)
        return self.logits(activations.features)

    def forward(
        self,
        tokens: Int[Array, "batch time"],
        positions: Positions | None = None,
        caches: list[KVCache] | None = None,
        rng: DropoutRng = None,
    ) -> tuple[Activations, list[KVCache]]:
        """Everything short of the logits. With KV caches, `tokens` continue what those hold, at `positions`."""
        config = self.config
        if positions is None:
            fits = self.wpe is None or tokens.shape[1] <= config.context
            require(fits, f"This model has learned {config.context} positions; give it no more tokens than that.")
            positions = jnp.arange(tokens.shape[1])[None]

        x = self.wte(tokens)
        if self.wpe is not None:
            x = x + self.wpe(positions.clip(0, config.context - 1))  # padding may run past the last position
        elif config.positions == "sinusoidal":
            x = x * math.sqrt(config.width) + sinusoids(positions, config.width)  # unscaled, they would drown x
        x = dropout(to_compute_dtype(x, config), config.dropout, fold_in(rng, 0))

        states, new_caches = [x], []
        for index, block in enumerate(self.h):
            x, cache = block(x, positions, caches[index] if caches else None, fold_in(rng, 1, index))
            states.append(x)
            new_caches.append(cache)

        activations = Activations(hidden_states=states, features=self.ln_f(x.astype(jnp.float32)))
        if self.future is None:
            return activations, new_caches
        return self.future(activations, new_caches, positions, caches, fold_in(rng, 2))

    def logits(self, features: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """The LM head: the dot product of a final hidden state with each token's vector."""
        return matmul(features, self.output_matrix.T, self.config.dtype, transposed=True)  # a hint about memory

    @property
    def output_matrix(self) -> Any:
        """[vocab, width]. Unless the LM head is untied, it is the token embedding."""
        return (self.wte if self.lm_head is None else self.lm_head).weight[...]

    def inspect(self, tokens: Int[ArrayLike, "batch time"], *, attention: bool = True) -> Activations:
        """Every hidden state, and each layer's attention weights."""
        return inspection.inspect(self, token_ids(tokens, self.config.vocab_size), attention)

    def lens(self, hidden_state: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """The logit lens: what the model would predict if this were its last block's output."""
        return self.logits(self.ln_f(hidden_state.astype(jnp.float32)))


class Block(nnx.Module):
    """Attention and the MLP each read the residual stream x through a norm, and add to it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.ln_1 = norm(config)
        self.attn = Attention(config, rngs)
        self.ln_2 = norm(config)
        self.mlp = MLP(config, rngs)

    def __call__(
        self, x: Hidden, positions: Positions, cache: KVCache | None, rng: DropoutRng
    ) -> tuple[Hidden, KVCache]:
        rate = self.config.dropout
        attended, cache = self.attn(self.ln_1(x), positions, cache, fold_in(rng, 0))
        x = x + dropout(attended, rate, fold_in(rng, 1))
        x = x + dropout(self.mlp(self.ln_2(x)), rate, fold_in(rng, 2))
        return x, cache


class Attention(nnx.Module):
    """Causal self-attention. With fewer heads of keys and values than of queries, it is grouped-query attention."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.c_attn = Linear(config.width, (config.heads + 2 * config.num_kv_heads) * config.head_dim, config, rngs)
        self.c_proj = Linear(config.width, config.width, config, rngs, residual=True)

    def __call__(
        self, x: Hidden, positions: Positions, cache: KVCache | None, rng: DropoutRng
    ) -> tuple[Hidden, KVCache]:
        config = self.config
        batch, time, _ = x.shape
        qkv = self.c_attn(x).reshape(batch, time, -1, config.head_dim)
        parts = jnp.split(qkv, [config.heads, config.heads + config.num_kv_heads], axis=2)
        q, k, v = (part.swapaxes(1, 2) for part in parts)  # each is [batch, heads, time, head_dim]
        if config.positions == "rope":
            q = rope(q, positions[:, None], config.rope_base, config.rope_scaling)
            k = rope(k, positions[:, None], config.rope_base, config.rope_scaling)

        if cache is None:  # the tokens see only each other
            cache, mask = KVCache(k, v), None
        else:
            cache, mask = cache.update(k, v, positions)
        rng = fold_in(rng, 0) if config.dropout and config.attention_dropout else None
        heads = self.attend(q, cache.k, cache.v, mask, rng)
        return self.c_proj(heads.swapaxes(1, 2).reshape(x.shape).astype(x.dtype)), cache

    def attend(self, q: Array, k: Array, v: Array, mask: Mask | None, rng: DropoutRng) -> Array:
        """Training has no cache, and so no mask: each token sees itself and all before it."""
        if mask is None:  # `formula` with a lower triangle for its mask, or a faster way that gives the same
            return tiling.causal_attention(self, self.formula, self.config, q, k, v, rng)
        return self.formula(q, k, v, mask, rng)

    def formula(self, q: Array, k: Array, v: Array, mask: Mask, rng: DropoutRng) -> Array:
        """softmax(q·kᵀ / √head_dim) v. `q` may be a few tokens of many, so its rows are not its positions."""
        config = self.config
        batch, heads, time, head_dim = q.shape
        grouped = batch, k.shape[1], -1  # [batch, kv_heads, rows]: heads that share keys and values stack their rows
        q = q.reshape(*grouped, head_dim).astype(jnp.float32)
        scores = matmul(q / math.sqrt(head_dim), k.swapaxes(2, 3), config.dtype).reshape(batch, heads, time, -1)
        scores = self.score_mod(scores, *positions_in(mask))
        probs = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
        probs = dropout(probs, config.dropout, rng)
        return matmul(probs.reshape(*grouped, k.shape[2]), v, config.dtype).reshape(batch, heads, time, -1)

    def score_mod(self, scores: Float[Array, "batch heads queries keys"], q_idx: Array, kv_idx: Array) -> Array:
        """The place for ALiBi, a sliding window or a soft cap. The two positions broadcast against the scores."""
        return scores


class MLP(nnx.Module):
    """Widen each token's vector, bend it, and project it back. Nothing crosses between tokens here."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        gated = config.block == "llama"
        self.c_fc = Linear(config.width, (2 if gated else 1) * config.mlp_dim, config, rngs)
        self.activation = SwiGLU() if gated else GELU()
        self.c_proj = Linear(config.mlp_dim, config.width, config, rngs, residual=True)

    def __call__(self, x: Hidden) -> Hidden:
        return self.c_proj(remat(self.activation, self.c_fc(x)))


class GELU(nnx.Module):
    """GPT-2's activation: x·Φ(x), by way of tanh."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=True)


class SwiGLU(nnx.Module):
    """Llama's activation: one half of the units gates the other."""

    def __call__(self, x: Array) -> Array:
        gate, up = jnp.split(x, 2, axis=-1)
        return jax.nn.silu(gate) * up
