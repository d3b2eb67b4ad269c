"""The forward pass, from the top down: the GPT, its transformer block, attention and the MLP.

Attribute names follow GPT-2 (wte, h, c_attn, ln_f and so on), so GPT-2's weights load without renaming.

Notes for readers who know PyTorch:

- An `nnx.Module` is like a `torch.nn.Module`, and `__call__` takes the place of `forward`.
- An annotation such as `Float[Array, "batch time width"]` documents the shape of an array.
- A model is a "pytree": a nested container of arrays. It can be passed to `jax.jit`, and rebuilt with other arrays.
- JAX arrays are immutable. `x.at[i].set(y)` returns a copy of x in which x[i] is y, and `x.at[i].get()` is x[i].
- JAX has no global random state. A random `key` is an explicit seed, and the same key always gives the same numbers.
  `rngs` hands out keys for the initial weights. `rng` holds the keys for dropout, and `rng=None` turns dropout off.
- `self.kernels` (kernels.py) only affects speed and rounding. Read `self.kernels.matmul(a, b)` as `a @ b`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from .config import ModelConfig
from .errors import require
from .heads import build_future
from .kv_cache import KVCache, Mask, positions_from_mask
from .layers import Activations, DropoutRng, Embedding, Hidden, Linear, check_token_ids, dropout, fold_in, make_norm
from .positions import Positions, rope, sinusoids


class GPT(nnx.Module):
    """A decoder-only transformer language model."""

    def __init__(self, config: ModelConfig, *, key: Array):
        """`key` is the seed of the initial weights, such as `jax.random.key(0)`."""
        rngs = nnx.Rngs(key)
        self.config, self.kernels = config, config.kernels
        # The token embedding (wte) and, if positions are learned, the position embedding (wpe).
        self.wte = Embedding(config.vocab_size, config.width, rngs, config.embedding_std)
        self.wpe = Embedding(config.context, config.width, rngs, std=0.01) if config.positions == "learned" else None
        self.h = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.ln_f = make_norm(config)
        # An untied LM head has a vector for each token, so it is stored as an embedding table.
        self.lm_head = Embedding(config.vocab_size, config.width, rngs) if config.untied else None
        self.future = build_future(config, Block, rngs)  # None in an ordinary GPT

    def __call__(self, tokens: Int[ArrayLike, "batch time"], *, key: Array | None = None) -> Array:
        """Return the next-token logits, [batch, time, vocab]. Passing a random `key` turns dropout on."""
        tokens = check_token_ids(tokens, self.config.vocab_size)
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
        """Run everything except the LM head. Return the hidden states, and the keys and values of each block.

        Training leaves `positions` and `caches` as None. Decoding passes only the newest tokens, together with their
        positions and the KV caches of the earlier tokens.
        """
        config = self.config
        if positions is None:
            fits = self.wpe is None or tokens.shape[1] <= config.context
            require(fits, f"This model has learned {config.context} positions; give it no more tokens than that.")
            positions = jnp.arange(tokens.shape[1])[None]

        # Embed the tokens and add their positions. RoPE adds nothing here, because it is applied inside attention.
        x = self.wte(tokens)
        if self.wpe is not None:
            x = x + self.wpe(
                positions.clip(0, config.context - 1)
            )  # a finished sequence in a batch may run past the end
        elif config.positions == "sinusoidal":
            # The sinusoids have amplitude 1, so the much smaller embeddings are scaled up to match.
            x = x * math.sqrt(config.width) + sinusoids(positions, config.width)
        x = dropout(self.kernels.cast_activations(x), config.dropout, fold_in(rng, 0))

        hidden_states, new_caches = [x], []
        for index, block in enumerate(self.h):
            x, cache = block(x, positions, caches[index] if caches else None, fold_in(rng, 1, index))
            hidden_states.append(x)
            new_caches.append(cache)

        activations = Activations(hidden_states=hidden_states, features=self.ln_f(x.astype(jnp.float32)))
        if self.future is None:
            return activations, new_caches
        return self.future(activations, new_caches, positions, caches, fold_in(rng, 2))

    def logits(self, features: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """The LM head: the dot product of each final hidden state with every token's vector."""
        return self.kernels.matmul_transposed(features, self.output_matrix)

    @property
    def output_matrix(self) -> Any:
        """The LM head's weights, [vocab, width]. With weight tying, the default, they are the token embedding."""
        return (self.wte if self.lm_head is None else self.lm_head).weight[...]


class Block(nnx.Module):
    """A pre-norm transformer block. Attention and the MLP each read the residual stream `x`, and add to it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config = config
        self.ln_1 = make_norm(config)
        self.attn = Attention(config, rngs)
        self.ln_2 = make_norm(config)
        self.mlp = MLP(config, rngs)

    def __call__(
        self, x: Hidden, positions: Positions, cache: KVCache | None, rng: DropoutRng
    ) -> tuple[Hidden, KVCache]:
        # fold_in gives each use of dropout its own random numbers. The integers 0, 1 and 2 are only labels.
        rate = self.config.dropout
        attended, cache = self.attn(self.ln_1(x), positions, cache, fold_in(rng, 0))
        x = x + dropout(attended, rate, fold_in(rng, 1))
        x = x + dropout(self.mlp(self.ln_2(x)), rate, fold_in(rng, 2))
        return x, cache


class Attention(nnx.Module):
    """Causal multi-head self-attention.

    If there are fewer key and value heads than query heads, several query heads share each key and value head. That is
    grouped-query attention (GQA), which makes the KV cache smaller.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config, self.kernels = config, config.kernels
        # One projection computes the queries, keys and values of all the heads.
        self.c_attn = Linear(config.width, (config.heads + 2 * config.num_kv_heads) * config.head_dim, config, rngs)
        self.c_proj = Linear(config.width, config.width, config, rngs, residual=True)

    def __call__(
        self, x: Hidden, positions: Positions, cache: KVCache | None, rng: DropoutRng
    ) -> tuple[Hidden, KVCache]:
        config = self.config
        batch, time, _ = x.shape
        qkv = self.c_attn(x).reshape(batch, time, -1, config.head_dim)
        parts = jnp.split(qkv, [config.heads, config.heads + config.num_kv_heads], axis=2)  # split at these indices
        q, k, v = (part.swapaxes(1, 2) for part in parts)  # [batch, heads, time, head_dim], with kv_heads for k and v
        if config.positions == "rope":
            q = rope(q, positions[:, None], config.rope_base, config.rope_scaling)
            k = rope(k, positions[:, None], config.rope_base, config.rope_scaling)

        if cache is None:  # training, or the first pass over a prompt: the tokens attend only to each other
            cache, mask = KVCache(k, v), None
        else:  # decoding: the new tokens also attend to the earlier tokens in the cache
            cache, mask = cache.update(k, v, positions)
        rng = fold_in(rng, 0) if config.dropout and config.attention_dropout else None
        heads = self.attend(q, cache.k, cache.v, mask, rng)

        # Concatenate the heads, and apply the output projection.
        return self.c_proj(heads.swapaxes(1, 2).reshape(x.shape).astype(x.dtype)), cache

    def attend(self, q: Array, k: Array, v: Array, mask: Mask | None, rng: DropoutRng) -> Array:
        """Apply `formula`. A mask of None means the causal mask, which the kernel builds before it calls `formula`."""
        if mask is None:
            return self.kernels.causal_attention(self, q, k, v, rng)
        return self.formula(q, k, v, mask, rng)

    def formula(self, q: Array, k: Array, v: Array, mask: Mask, rng: DropoutRng) -> Array:
        """Scaled dot-product attention: softmax(q·kᵀ / √head_dim) · v."""
        batch, heads, time, head_dim = q.shape
        # For GQA, the query heads that share a key head are stacked as extra rows: [batch, kv_heads, rows, ...].
        # Without GQA, kv_heads equals heads, and all the reshapes in this method do nothing.
        grouped = batch, k.shape[1], -1
        q = q.reshape(*grouped, head_dim).astype(jnp.float32)
        scores = self.kernels.matmul(q / math.sqrt(head_dim), k.swapaxes(2, 3))
        scores = scores.reshape(batch, heads, time, -1)  # [batch, heads, queries, keys]
        scores = self.score_mod(scores, *positions_from_mask(mask))  # this does nothing unless it is overridden
        probs = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
        probs = dropout(probs, self.config.dropout, rng)
        return self.kernels.matmul(probs.reshape(*grouped, k.shape[2]), v).reshape(batch, heads, time, -1)

    def score_mod(self, scores: Float[Array, "batch heads queries keys"], q_idx: Array, kv_idx: Array) -> Array:
        """A hook for variants such as ALiBi, a sliding window or a soft cap, as in PyTorch's FlexAttention.

        `q_idx` and `kv_idx` are the positions of the queries and the keys. They broadcast against `scores`.
        """
        return scores


class MLP(nnx.Module):
    """Position-wise feed-forward network: up-projection, activation, down-projection."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        gated = config.block == "llama"  # a gated activation takes two inputs for each output
        self.kernels = config.kernels
        self.c_fc = Linear(config.width, (2 if gated else 1) * config.mlp_dim, config, rngs)
        self.activation = SwiGLU() if gated else GELU()
        self.c_proj = Linear(config.mlp_dim, config.width, config, rngs, residual=True)

    def __call__(self, x: Hidden) -> Hidden:
        x = self.c_fc(x)
        x = self.kernels.apply(self.activation, x)  # the same as self.activation(x)
        return self.c_proj(x)


class GELU(nnx.Module):
    """GPT-2's activation function, in its tanh approximation."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=True)


class SwiGLU(nnx.Module):
    """Llama's activation function: one half of the input gates the other half."""

    def __call__(self, x: Array) -> Array:
        gate, up = jnp.split(x, 2, axis=-1)
        return jax.nn.silu(gate) * up
