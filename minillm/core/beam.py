"""Beam search, with the same rules as Hugging Face transformers. The whole search is one compiled loop.

Each prompt has `num_beams` live hypotheses, which are partial continuations scored by their total log-probability.
Each step does three things:

1. It extends every live hypothesis by every token, and takes the best of these candidates.
2. It moves the candidates that have ended to the finished hypotheses.
3. It keeps the `num_beams` best of the other candidates as the new live hypotheses.

A total log-probability falls with every token, which would favor short results. So finished hypotheses are ranked by
total / (number of new tokens)^length_penalty.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .decode import Sequence, State, copy_to_host, prefill
from .errors import require
from .gpt import GPT
from .kernels import padded_length
from .kv_cache import KVCache, TreeCache, add_slots
from .sampling import DecodingConfig, apply_penalties


class Hypotheses(NamedTuple):
    """A fixed number of hypotheses for each prompt, best first. A score of -inf marks an unused entry."""

    tokens: Int[Array, "batch count time"]  # the prompt, the continuation and padding
    logprobs: Float[Array, "batch count time"]  # the log-probability of each generated token
    length: Int[Array, "batch count"]
    score: Float[Array, "batch count"]

    def take(self, index: Int[Array, "batch kept"]) -> "Hypotheses":
        """Select hypotheses by their index, separately for each prompt."""
        return Hypotheses(*(x[jnp.arange(len(x))[:, None], index] for x in self))


class BeamCache(NamedTuple):
    """The KV caches of the live hypotheses.

    All the hypotheses of a prompt share one cache. Each step fills one new slot for each hypothesis, and a mask records
    which slots hold that hypothesis's own tokens. So reordering the hypotheses reorders only the mask, and no key or
    value is ever copied. With two beams, the slots are:

        the prompt without its last token | step 1: beam 0, beam 1 | step 2: beam 0, beam 1 | ...

    The slots of a discarded hypothesis are never reused.
    """

    caches: list[KVCache]
    mask: Bool[Array, "batch beams slots"]
    next_slot: Int[Array, "batch 1 1"]  # the first slot that is still empty

    def feed(self, model: GPT, live: Hypotheses) -> tuple[Float[Array, "batch beams vocab"], "BeamCache"]:
        """Run the model on the last token of each hypothesis, and return the logits."""
        _, num_beams, slots = self.mask.shape
        # Hypothesis i stores its token in slot next_slot + i, and attends to that slot from now on.
        mask = self.mask | (jnp.arange(slots) == self.next_slot + jnp.arange(num_beams)[:, None])
        last_tokens = jnp.take_along_axis(live.tokens, live.length[..., None] - 1, axis=2, mode="clip")[..., 0]
        # To the model, a prompt's hypotheses look like `num_beams` tokens of one sequence, with an unusual mask.
        activations, caches = model.forward(
            last_tokens, live.length - 1, [TreeCache(x.k, x.v, mask) for x in self.caches]
        )
        caches = [KVCache(x.k, x.v) for x in caches]
        return model.logits(activations.features), BeamCache(caches, mask, self.next_slot + num_beams)


class Search(NamedTuple):
    """The variables of the compiled loop."""

    live: Hypotheses
    finished: Hypotheses
    done: Bool[Array, "batch"]
    num_new: Array  # the number of tokens generated so far
    cache: BeamCache


def beam_search(
    model: GPT,
    sequences: list[Sequence],
    config: DecodingConfig,
    num_beams: int,
    length_penalty: float = 1.0,
    should_stop: Callable | None = None,
) -> None:
    """Extend each sequence with its best hypothesis. Of `config`, only the penalties and the end tokens apply.

    `should_stop(tokens, length, num_new)` is a hook that can end a hypothesis for another reason, such as a stop text.
    It runs inside compiled code, so it must be wrapped in `jax.tree_util.Partial`.
    """
    fits = all(x.length + x.max_new_tokens <= model.config.context + 1 for x in sequences)  # the last is not fed
    require(fits, "Beam search cannot go past the model's context. Use a shorter prompt or fewer new tokens.")
    limit = np.array([x.max_new_tokens for x in sequences], np.int32)
    max_steps = padded_length(limit.max(), 32)
    state = prefill(model, sequences)
    best = search(model, config, state, limit, np.float32(length_penalty), should_stop, num_beams, max_steps)
    copy_to_host(best, sequences, config)


@partial(jax.jit, static_argnames=("num_beams", "max_steps"))
def search(
    model: GPT,
    config: DecodingConfig,
    state: State,
    limit: Int[Array, "batch"],
    length_penalty: Array,
    should_stop: Callable | None,
    num_beams: int,
    max_steps: int,
) -> Hypotheses:
    """Return the best finished hypothesis of each prompt. `limit` is each prompt's maximum number of new tokens.

    The arrays of the result have no `count` axis, so `copy_to_host` can read them like those of a `State`.
    """

    def step(now: Search) -> Search:
        num_new = now.num_new + 1

        # 1. Extend the live hypotheses.
        logits, cache = now.cache.feed(model, now.live)
        candidates, parents, token = extend(config, now.live, jax.nn.log_softmax(logits))

        # 2. A candidate finishes if it ends or reaches the limit, provided that it is among the `num_beams` best.
        ends = config.is_end(token)
        if should_stop is not None:
            ends |= should_stop(candidates.tokens, candidates.length, num_new)
        at_limit = num_new == limit
        finishes = (ends | at_limit[:, None]) & (jnp.arange(token.shape[1]) < num_beams) & ~now.done[:, None]
        final_score = jnp.where(finishes, candidates.score / num_new**length_penalty, -jnp.inf)
        finished = keep_best(now.finished, candidates._replace(score=final_score))

        # 3. The best candidates that have not ended stay alive. Each inherits its parent's slots in the cache.
        score, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, candidates.score), num_beams)
        live = candidates.take(kept)._replace(score=score)
        parents = jnp.take_along_axis(parents, kept, axis=1)
        cache = cache._replace(mask=jnp.take_along_axis(cache.mask, parents[..., None], axis=1))

        # Stop early when the best live hypothesis, if it ended now, would not beat the worst finished hypothesis.
        # This is Hugging Face's heuristic. With a length penalty above 0, a longer hypothesis could still have won.
        should_end = score[:, 0] / num_new**length_penalty <= finished.score[:, -1]
        return Search(live, finished, now.done | should_end | at_limit, num_new, cache)

    # At the start nothing has finished, and the only live hypothesis is the prompt itself, with a score of 0.
    copies = [jnp.repeat(x[:, None], num_beams, axis=1) for x in (state.tokens, state.logprobs, state.length)]
    empty = Hypotheses(*copies, jnp.full(copies[-1].shape, -jnp.inf, jnp.float32))  # type: ignore[call-arg]
    live = empty._replace(score=empty.score.at[:, 0].set(0))

    # Prefill left room for one hypothesis, so add slots for the others. All of them attend to the prompt. The first
    # step feeds the prompt's last token again, so that token's slot counts as empty.
    caches = add_slots(state.caches, (num_beams - 1) * max_steps)
    next_slot = state.length[:, None, None] - 1
    mask = jnp.repeat(jnp.arange(caches[0].k.shape[2]) < next_slot, num_beams, axis=1)

    start = Search(live, empty, limit == 0, jnp.int32(0), BeamCache(caches, mask, next_slot))
    finished = model.kernels.while_loop(lambda now: ~now.done.all(), step, start).finished
    tokens, logprobs, length, score = (x[:, 0] for x in finished)

    # If the logits were NaN, no hypothesis has finished. Return one token with a NaN, so that `copy_to_host` raises.
    logprobs = jnp.where(jnp.isfinite(score)[:, None], logprobs, jnp.nan)
    return Hypotheses(tokens, logprobs, jnp.maximum(length, state.length + 1), score)


def extend(
    config: DecodingConfig, live: Hypotheses, logprobs: Float[Array, "batch beams vocab"]
) -> tuple[Hypotheses, Array, Array]:
    """Return the best one-token extensions of the live hypotheses, with the parent and the new token of each."""
    batch, num_beams, time = live.tokens.shape
    flat = logprobs.reshape(batch * num_beams, -1)  # the penalties treat each hypothesis as a separate sequence
    totals = live.score.reshape(-1, 1) + apply_penalties(
        config, flat, live.tokens.reshape(-1, time), live.length.ravel()
    )

    # Take enough candidates that `num_beams` remain, even if every hypothesis is extended by every end token.
    # As in Hugging Face, that is at least 2 · num_beams, and the penalties apply to log-probabilities, not logits.
    count = (1 + max(1, len(config.end_tokens))) * num_beams
    score, index = jax.lax.top_k(totals.reshape(batch, -1), count)
    parents, token = jnp.divmod(index, totals.shape[1])  # index = parent · vocab_size + token
    logprob = logprobs[jnp.arange(batch)[:, None], parents, token]

    # Copy each parent, and write the new token after its last one.
    copied = live.take(parents)
    is_new = jnp.arange(time) == copied.length[..., None]
    tokens = jnp.where(is_new, token[..., None], copied.tokens)
    logprobs = jnp.where(is_new, logprob[..., None], copied.logprobs)
    return Hypotheses(tokens, logprobs, copied.length + 1, score), parents, token


def keep_best(finished: Hypotheses, new: Hypotheses) -> Hypotheses:
    """Merge two sets of hypotheses, and keep the best. The result has the same size as `finished`."""
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), finished, new)
    _, best = jax.lax.top_k(both.score, finished.score.shape[1])
    return both.take(best)
