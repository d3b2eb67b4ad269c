"""Speculative decoding: the future encoder's heads draft the next tokens, and one forward pass checks them all.

Every token that is kept is the one that ordinary decoding would choose there. A right guess only means that the logits
for the token after it are already at hand. The next pass overwrites what a wrong one left in the KV cache.
"""

import jax.numpy as jnp
from jaxtyping import Array

from minillm.decoding.filters import Lengths, Scores, repeats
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
    token, advanced = state.tokens[jnp.arange(len(before)), state.length - 1], state.length > before
    hidden, imagined, drafts = last.features, state, []
    assert model.future
    for head in range(count):
        hidden = model.future.look_ahead(model, head, hidden, token[:, None], last.hidden_states)
        scores = prompt_lookup(every_draft_logit(model, hidden[:, 0]), imagined)
        imagined, token = append(rules, imagined, scores, advanced)
        drafts.append(token)
    return state._replace(drafts=jnp.where(advanced[:, None], jnp.stack(drafts, axis=1), state.drafts))


def every_draft_logit(model: GPT, hidden: Array) -> Scores:
    """A token that the heads cannot draft scores -inf."""
    assert model.future
    logits = model.future.logits(model, hidden)
    return jnp.pad(logits, ((0, 0), (0, model.config.vocab_size - logits.shape[1])), constant_values=-jnp.inf)


def prompt_lookup(scores: Scores, state: DecodeState) -> Scores:
    """Prompt-lookup decoding. A head cannot copy, so tokens that would continue a repeat move ahead of its best."""
    ahead = jnp.maximum(scores, scores.max(-1, keepdims=True) - 4) + 5  # those within 4 of it keep their order
    return jnp.where(repeats(state.tokens, state.length, LOOKUP + 1, scores.shape[1]), ahead, scores)
