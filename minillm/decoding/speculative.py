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
    logits, count = model.logits(activations.features), state.drafts.shape[1]
    before, active = state.length, state.active(until)
    state = state._replace(passes=state.passes + active)
    for offset in range(count + 1):
        state, token = append(rules, state, logits[:, offset], active)
        if offset < count:
            active &= (token == state.drafts[:, offset]) & state.active(until)

    # Draft on from the last token kept. The heads choose by the same rules and noise, so they agree more often.
    last = pick(activations, (state.length - before - 1)[:, None])
    token, advanced = state.tokens[jnp.arange(len(before)), state.length - 1], state.length > before
    features, imagined, drafts = last.features, state, []
    for head in range(count):
        features = model.look_ahead(head, features, token[:, None], last.hidden_states)
        scores = with_echoes(every_draft_logit(model, features[:, 0]), imagined)
        imagined, token = append(rules, imagined, scores, advanced)
        drafts.append(token)
    return state._replace(drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))


def every_draft_logit(model: GPT, features: Array) -> Scores:
    """A token that the heads cannot draft scores -inf."""
    logits = model.draft_logits(features)
    return jnp.pad(logits, ((0, 0), (0, model.config.vocab_size - logits.shape[1])), constant_values=-jnp.inf)


def with_echoes(scores: Scores, state: State) -> Scores:
    """A head sees one position and cannot copy. So tokens that would continue a repeat move ahead of its best."""
    ahead = jnp.maximum(scores, scores.max(-1, keepdims=True) - 4) + 5  # those within 4 of it keep their order
    return jnp.where(repeats(state.tokens, state.length, ECHO + 1, scores.shape[1]), ahead, scores)
