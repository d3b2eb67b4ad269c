"""What the heads learn: the text's later tokens or, if they only draft, what the frozen model itself will predict."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm.errors import require
from minillm.model.gpt import GPT, Activations
from minillm.model.loss import token_losses
from minillm.system import devices
from minillm.text.store import TokenStore

WEIGHT = 0.3  # of the heads' mean loss, beside the next token's
TEMPERATURE = 0.5  # of both sides in drafting's loss. A draft counts only if it is the model's choice: the top matters.
Metrics = dict[str, Array]


def shifted(loss_weights: Float[Array, "*batch time"], lookahead: int) -> Float[Array, "lookahead *batch time"]:
    """The loss weights of the token 1, 2 ... lookahead places on. Past the end they are 0."""
    time = loss_weights.shape[-1]
    padded = jnp.concatenate([loss_weights, jnp.zeros((*loss_weights.shape[:-1], lookahead))], axis=-1)
    return jnp.stack([padded[..., offset : offset + time] for offset in range(lookahead)])


def with_heads(
    model: GPT, trunk: Activations, targets: Array, weights: Array, metrics: Metrics
) -> tuple[Array, Metrics]:
    """What to minimise, and the next token's `metrics` with the heads' added. `weights` are `shifted`."""
    if model.config.drafts_only:
        losses = (weights[1:] * guesses(model, trunk, targets)[0]).sum((1, 2))
        return losses.mean(), {"loss": losses.mean()} | {f"loss_{n}": loss for n, loss in enumerate(losses, 2)}
    hidden, total, heads = trunk.features, metrics["loss"], model.config.lookahead - 1
    for head in range(heads):  # each is given the true token that the one before had to predict
        hidden, targets = model.look_ahead(head, hidden, targets), jnp.roll(targets, -1, axis=1)
        loss, accuracy = (
            (weights[head + 1] * x).sum() for x in token_losses(model.logits, hidden, targets, model.config)
        )
        metrics = metrics | {f"loss_{head + 2}": loss, f"accuracy_{head + 2}": accuracy}
        total += WEIGHT / heads * loss
    return total, metrics


def guesses(model: GPT, trunk: Activations, targets: Int[Array, "rows time"]) -> tuple[Array, Array]:
    """Each head's KL divergence from the model's prediction, and its likeliest token. Both are [heads, rows, time]."""
    wanted = jax.nn.log_softmax(model.draft_logits(trunk.features) / TEMPERATURE)
    hidden, losses, best = trunk.features, [], []
    for head in range(model.config.lookahead - 1):
        hidden = model.look_ahead(head, hidden, jnp.roll(targets, -head, axis=1), trunk.hidden_states)
        logits, wanted = model.draft_logits(hidden), jnp.roll(wanted, -1, axis=1)
        losses.append((jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits / TEMPERATURE))).sum(-1))
        best.append(logits.argmax(-1))
    return jnp.stack(losses), jnp.stack(best)


@dataclass(frozen=True)
class Drafts:
    """On validation text. Each head is told the text's tokens up to the one that it guesses."""

    accuracy: list[float]  # how often each head's guess was the model's own likeliest token
    tokens_per_pass: float  # 1, and the guesses that were right along with all before them
    loss: float


@jax.jit
def _judge(model: GPT, tokens: Int[Array, "rows time+1"]) -> tuple[Array, Array]:
    trunk = model.forward(tokens[:, :-1])[0]
    losses, best = guesses(model, trunk, tokens[:, 1:])
    chosen = model.logits(trunk.features).argmax(-1)  # of the whole vocabulary
    return losses, best == jnp.stack([jnp.roll(chosen, -1 - head, axis=1) for head in range(len(best))])


def assess(model: GPT, store: TokenStore, context: int, every: int = 1) -> Drafts | None:
    """Heads that only draft, on the store's sequences or one in `every`. None for any other model."""
    if not model.config.drafts_only:
        return None
    heads, losses, right = model.config.lookahead - 1, [], []
    require(len(store) > heads + 2, "The validation text is too short to guess ahead in. Give more text.")
    for begin in range(0, len(store) - heads - 1, context * every):
        usable = slice(min(context, len(store) - 1 - begin) - heads)  # where every head has something to guess
        loss, correct = map(devices.to_host, _judge(model, store.tokens(np.array([begin]), context + 1)))
        losses.append(loss[:, 0, usable])
        right.append(correct[:, 0, usable])
    hits = np.hstack(right)
    return Drafts(hits.mean(1).tolist(), 1 + float(hits.cumprod(0).sum(0).mean()), float(np.hstack(losses).mean()))
