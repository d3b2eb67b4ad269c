"""Speculative decoding: the future encoder's heads draft the next tokens, and one forward pass checks them all.

Every token that is kept is the one that ordinary decoding would choose there. A right guess only means that the logits
for the token after it are already at hand. The next pass overwrites what a wrong one left in the KV cache.
"""

import jax.numpy as jnp
from jaxtyping import Array

from minillm.decoding.filters import History, Lengths, continuations
from minillm.decoding.loop import DecodeState, Rules, append, feed, pick
from minillm.model.gpt import GPT

LOOKUP = 3  # once this many tokens in a row have come again, what followed them then is the best guess


def speculative_step(model: GPT, rules: Rules, state: DecodeState, until: Lengths) -> DecodeState:
    activations, state = feed(model, state)
    logits, count = model.logits(activations.features), state.drafts.shape[1]
    before, active = state.length, state.active(until)
    state = state._replace(passes=state.passes + active)
    for offset in range(count + 1):
        state, token = append(rules, state, logits[:, offset], active)
        if offset < count:
            active &= (token == state.drafts[:, offset]) & state.active(until)

    # Draft on from the last token kept. The heads choose by the same rules and noise, so they agree more often.
    last = pick(activations, (state.length - before - 1)[:, None])
    history, length, hidden = state.tokens, state.length, last.features
    everyone, heads, drafts = jnp.arange(len(length)), model.future, []
    token = history[everyone, length - 1]
    assert heads
    for head in range(count):
        hidden = heads.look_ahead(model, head, hidden, token[:, None], last.hidden_states)
        token = rules.choose(heads.draft_logits(model, hidden[:, 0]), history, length)
        if not 0 < rules.no_repeat_ngram <= LOOKUP + 1:
            token = prompt_lookup(history, length, token)
        history, length = history.at[everyone, length].set(token, mode="drop"), length + 1
        drafts.append(token)
    advanced = state.length > before
    return state._replace(drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))


def prompt_lookup(history: History, length: Lengths, guess: Array) -> Array:
    """Prompt-lookup decoding. A head cannot copy, so its guess gives way to a token that would continue a repeat."""
    follows = continuations(history, length, LOOKUP + 1)
    latest = history[jnp.arange(len(history)), (follows * jnp.arange(history.shape[1])).argmax(-1)]
    keeps_guess = ~follows.any(-1) | (follows & (history == guess[:, None])).any(-1)
    return jnp.where(keeps_guess, guess, latest)
