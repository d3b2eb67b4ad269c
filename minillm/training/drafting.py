"""`--drafts-only`: the heads learn what the frozen model itself will predict, and are judged by agreeing with it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from minillm.errors import require
from minillm.model.gpt import GPT, Activations
from minillm.system import devices
from minillm.text.store import TokenStore

TEMPERATURE = 0.5  # of both sides in the loss. A draft counts only if it is the model's own choice, so the top matters.


@dataclass(frozen=True)
class Drafts:
    """On validation text. Each head is told the text's tokens up to the one that it guesses."""

    accuracy: list[float]  # how often each head's guess was the model's own likeliest token
    tokens_per_pass: float  # 1, and the guesses that were right along with all before them
    loss: float


def guesses(model: GPT, trunk: Activations, targets: Int[Array, "rows time"]) -> tuple[Array, Array]:
    """Each head's divergence from the model's prediction, and its likeliest token. Both are [heads, rows, time]."""
    wanted = jax.nn.log_softmax(model.draft_logits(trunk.features) / TEMPERATURE)
    features, losses, best = trunk.features, [], []
    for head in range(model.config.lookahead - 1):
        features = model.look_ahead(head, features, jnp.roll(targets, -head, axis=1), trunk.hidden_states)
        logits, wanted = model.draft_logits(features), jnp.roll(wanted, -1, axis=1)
        losses.append(optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(logits / TEMPERATURE), wanted))
        best.append(logits.argmax(-1))
    return jnp.stack(losses), jnp.stack(best)


def objective(
    model: GPT, trunk: Activations, targets: Int[Array, "rows time"], shares: Float[Array, "offsets rows time"]
) -> tuple[Array, dict[str, Array]]:
    losses = (shares[1:] * guesses(model, trunk, targets)[0]).sum((1, 2))
    return losses.mean(), {"loss": losses.mean()} | {f"loss_{head + 2}": loss for head, loss in enumerate(losses)}


@jax.jit
def _judge(model: GPT, tokens: Int[Array, "rows time+1"]) -> tuple[Array, Array]:
    trunk = model.forward(tokens[:, :-1])[0]
    losses, best = guesses(model, trunk, tokens[:, 1:])
    chosen = model.logits(trunk.features).argmax(-1)  # of the whole vocabulary
    return losses, best == jnp.stack([jnp.roll(chosen, -1 - head, axis=1) for head in range(len(best))])


def assess(model: GPT, store: TokenStore, context: int, every: int = 1) -> Drafts:
    """On the store's sequences, or one in `every`, at the positions where every head has something to guess."""
    heads, losses, right = model.config.lookahead - 1, [], []
    require(len(store) > heads + 2, "The validation text is too short to guess ahead in. Give more text.")
    for begin in range(0, len(store) - heads - 1, context * every):
        usable = slice(min(context, len(store) - 1 - begin) - heads)
        loss, correct = map(devices.to_host, _judge(model, store.tokens(np.array([begin]), context + 1)))
        losses.append(loss[:, 0, usable])
        right.append(correct[:, 0, usable])
    hits = np.hstack(right)
    return Drafts(hits.mean(1).tolist(), 1 + float(hits.cumprod(0).sum(0).mean()), float(np.hstack(losses).mean()))
