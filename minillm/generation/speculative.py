"""Speculative decoding: look-ahead heads draft the next tokens, and one forward pass checks them all.

Every token that is kept is the one that ordinary decoding would choose there. A right guess only means that the logits
for the token after it are already at hand. The next pass overwrites what a wrong one left in the KV cache.
"""

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from minillm.core.decode import State, at_times
from minillm.core.gpt import GPT
from minillm.core.heads import draft_logits
from minillm.core.penalties import History, Lengths, continuations
from minillm.core.sampling import choose
from minillm.fast.weight_layout import with_quick_heads
from minillm.generation.rules import Rules

LOOKUP = 3  # once this many tokens in a row have come again, what followed them then is the best guess


def prepare(model: GPT) -> tuple[GPT, Partial, int]:
    """The model as it speculates, its step, and how many tokens that drafts."""
    quick, table = with_quick_heads(model)
    return quick, Partial(speculative_step, table), model.config.lookahead - 1


def speculative_step(table: Array, model: GPT, rules: Rules, state: State) -> State:
    """`table` is the rows of the LM head that a draft is chosen among."""
    activations, state = state.feed(model)
    logits, count = model.logits(activations.features), state.drafts.shape[1]
    before, active = state.length, state.active
    state = state._replace(passes=state.passes + active)
    for offset in range(count + 1):
        token = choose(rules, logits[:, offset], state.tokens, state.length)
        state = state.append(rules, token, logits[:, offset], active)
        if offset < count:
            active &= (token == state.drafts[:, offset]) & state.active

    # Draft on from the last token kept. The heads choose by the same rules and noise, so they agree more often.
    last = at_times(activations, (state.length - before - 1)[:, None])
    history, length, hidden = state.tokens, state.length, last.features
    everyone, heads, drafts = jnp.arange(len(length)), model.future, []
    token = history[everyone, length - 1]
    assert heads
    for head in range(count):
        hidden = heads.look_ahead(model, head, hidden, token[:, None], last.hidden_states)
        token = choose(rules, draft_logits(hidden[:, 0], table, model.config), history, length)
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
