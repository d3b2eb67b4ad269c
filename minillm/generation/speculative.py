"""Speculative decoding: look-ahead heads draft the next tokens, and one forward pass verifies them all.

Every generated token is the token that ordinary decoding would choose. A correct draft only means that the logits for
the following token are already computed. The next pass overwrites the KV cache entries of rejected drafts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int

from minillm.core.decode import State, run_steps
from minillm.core.penalties import Lengths, Tokens, follows_same_prefix
from minillm.core.sampling import DecodingConfig, choose_token
from minillm.experiments.kv_check import select_positions
from minillm.fast.weight_layout import with_int8_heads
from minillm.generation.texts import TextSequence
from minillm.model import GPT

LOOKUP = 3  # if the last LOOKUP tokens have occurred before, the token that followed them is used as the draft


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DraftState(State):
    drafts: Int[Array, "batch drafts"]
    passes: Int[Array, "batch"]  # the forward passes since the loop last paused


def prepare(model: GPT, texts: list[TextSequence]) -> tuple[GPT, Callable]:
    """Return the model to decode with, and the replacement for the core's `run_steps`."""
    quick, table = with_int8_heads(model)

    def run(model: GPT, config: DecodingConfig, state: State) -> State:
        drafts = jax.device_put(np.zeros((len(texts), model.config.lookahead - 1), np.int32))  # used after a prefill
        state = DraftState(
            **{"drafts": drafts} | vars(state) | {"passes": jax.device_put(np.zeros(len(texts), np.int32))}
        )
        result = run_steps(model, config, state, Partial(speculative_step, table))
        for text, passes, length in zip(texts, *np.array([result.passes, result.length]).tolist(), strict=True):
            if passes:
                text.passes += passes
                text.tokens_of_passes += length - text.length
        return result

    return quick, run


def speculative_step(table: Array, model: GPT, config: DecodingConfig, state: DraftState) -> DraftState:
    """Verify the drafts in one forward pass, and draft again. `table` is the part of the LM head used for drafting."""
    activations, state = state.feed(model, jnp.concatenate([state.last_token, state.drafts], axis=1))
    logits, count = model.logits(activations.features), state.drafts.shape[1]
    before, active = state.length, state.active
    state = replace(state, passes=state.passes + active)
    for offset in range(count + 1):
        token = choose_token(config, logits[:, offset], state.tokens, state.length)
        state = state.append(config, token, logits[:, offset], active)
        if offset < count:
            active &= (token == state.drafts[:, offset]) & state.active

    # Draft from the last accepted token. Drafts use the same filters and random numbers, so they match more often.
    last = select_positions(activations, (state.length - before - 1)[:, None])
    history, length, hidden, token = state.tokens, state.length, last.features, state.last_token[:, 0]
    drafts = []
    assert model.future
    for head in range(count):
        hidden = model.future.look_ahead(model, head, hidden, token[:, None], last.hidden_states)
        token = choose_token(config, model.kernels.matmul_transposed(hidden[:, 0], table), history, length)
        if not 0 < config.no_repeat_ngram <= LOOKUP + 1:
            token = prompt_lookup(history, length, token)
        history, length = history.at[jnp.arange(len(length)), length].set(token, mode="drop"), length + 1
        drafts.append(token)
    advanced = state.length > before
    return replace(state, drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))


def prompt_lookup(history: Tokens, length: Lengths, guess: Array) -> Array:
    """Prompt-lookup decoding: if the last tokens have occurred before, draft a token that followed them.

    A look-ahead head cannot copy from the context. So its `guess` is kept only if there is no earlier occurrence, or if
    `guess` itself followed one. Otherwise the draft is the token after the most recent occurrence.
    """
    follows = follows_same_prefix(history, length, LOOKUP + 1)
    latest = history[jnp.arange(len(history)), (follows * jnp.arange(history.shape[1])).argmax(-1)]
    keeps_guess = ~follows.any(-1) | (follows & (history == guess[:, None])).any(-1)
    return jnp.where(keeps_guess, guess, latest)
