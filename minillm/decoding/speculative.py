"""Speculative decoding: the look-ahead heads guess the next tokens, and one pass of the model checks them all.

Every token that is kept is the one that plain decoding would choose there. A right guess only means that the logits
for the token after it are already at hand. A wrong one leaves cache slots that the next pass overwrites.
"""

import jax.numpy as jnp
from jaxtyping import Array

from minillm.decoding.filters import Lengths, Scores, repeats
from minillm.decoding.loop import Rules, State, append, feed, pick
from minillm.model.gpt import GPT

ECHO = 3  # once this many tokens in a row have come again, what followed them then is the best guess


def speculative_step(model: GPT, rules: Rules, state: State, until: Lengths) -> State:
    activations, state = feed(model, state)
    logits, guesses = model.logits(activations.features), state.drafts.shape[1]
    before, rows = state.length, state.active(until)
    state = state._replace(passes=state.passes + rows)
    for offset in range(guesses + 1):
        state, token = append(rules, state, logits[:, offset], rows)
        if offset < guesses:
            rows &= (token == state.drafts[:, offset]) & state.active(until)

    # Draft on from the last token kept. The heads choose by the same rules and noise, so they agree more often.
    last = pick(activations, (state.length - before - 1)[:, None])
    token, advanced = state.tokens[jnp.arange(len(before)), state.length - 1], state.length > before
    features, imagined, drafts = last.features, state, []
    for head in range(guesses):
        features = model.look_ahead(head, features, token[:, None], last.hidden_states)
        imagined, token = append(rules, imagined, draft_scores(model, features[:, 0], imagined), advanced)
        drafts.append(token)
    return state._replace(drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))


def draft_scores(model: GPT, features: Array, state: State) -> Scores:
    """The head's logits, and -inf for tokens that it cannot draft. It sees one position, so copying is done for it."""
    logits, vocab = model.draft_logits(features), model.config.vocab_size
    scores = jnp.pad(logits, ((0, 0), (0, vocab - logits.shape[1])), constant_values=-jnp.inf)
    ahead_of_all = jnp.maximum(scores, logits.max(-1, keepdims=True) - 4) + 5
    return jnp.where(repeats(state.tokens, state.length, ECHO + 1, vocab), ahead_of_all, scores)
