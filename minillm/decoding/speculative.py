"""Speculative decoding: the look-ahead heads guess the next tokens, and one pass of the model checks them all.

Every token that is kept is the one that plain decoding would choose there. A right guess only means that the logits
for the token after it are already at hand. A wrong one leaves cache slots that the next pass overwrites.
"""

import jax.numpy as jnp

from minillm.decoding.filters import Lengths
from minillm.decoding.loop import Rules, State, append, feed
from minillm.model.gpt import GPT


def speculative_step(model: GPT, rules: Rules, state: State, until: Lengths) -> State:
    features, state = feed(model, state)
    logits, guesses = model.logits(features), state.drafts.shape[1]
    before, rows = state.length, state.active(until)
    state = state._replace(passes=state.passes + rows)
    for offset in range(guesses + 1):
        state, token = append(rules, state, logits[:, offset], rows)
        if offset < guesses:
            rows &= (token == state.drafts[:, offset]) & state.active(until)

    # Draft on from the last token kept. The heads choose by the same rules and noise, so they agree more often.
    everyone, advanced = jnp.arange(len(before)), state.length > before
    ahead, token = features[everyone, state.length - before - 1], state.tokens[everyone, state.length - 1]
    imagined, drafts = state, []
    for head in range(guesses):
        ahead = model.look_ahead(head, ahead, token)
        imagined, token = append(rules, imagined, model.logits(ahead), advanced)
        drafts.append(token)
    return state._replace(drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))
