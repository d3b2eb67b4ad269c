"""Training objectives and their validation: next-token prediction, multi-token prediction and distillation."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm.core.future import FutureEncoder
from minillm.core.heads import Planner
from minillm.core.layers import Activations
from minillm.core.loss import cross_entropy
from minillm.core.parameters import Params
from minillm.core.train import Batch, Metrics, TrainState, next_token_loss
from minillm.errors import NotFinite, require
from minillm.evaluation.answers import exact_match
from minillm.evaluation.breakdown import Breakdown
from minillm.evaluation.noise import stderr_of_ratio
from minillm.evaluation.perplexity import Evaluation, evaluate, target_logprobs
from minillm.experiments.aux_loss import with_aux_losses
from minillm.experiments.model_class import assemble
from minillm.fast.kernels import is_argmax
from minillm.model import GPT
from minillm.system import devices
from minillm.system.progress import Reporter
from minillm.training.dataset import Data
from minillm.training.plan import Plan
from minillm.training.remat import rematerialize

# The temperature of both distributions in the distillation loss. It is low to emphasize the most likely tokens, because
# a draft is accepted only if it matches the model's own choice.
TEMPERATURE = 0.5
BUILT_IN_METRICS = re.compile(
    r"step|loss|val_loss|(val|train)_exact|order_loss|learning_rate|gradient_norm|tokens|flops|seconds|(loss|accuracy)_\d+"
)


@dataclass(frozen=True)
class Drafts:
    """Metrics of the look-ahead heads on the validation text, measured with teacher forcing."""

    accuracy: list[float]  # how often each head predicted the model's own most likely token
    tokens_per_pass: float  # 1 plus the mean number of correct drafts before the first wrong one
    loss: float


Report = tuple[Evaluation, Drafts | None, float | None]  # the last item is the exact match


class Validation(NamedTuple):
    loss: float
    noise: float = math.inf  # the sampling error of the loss: twice its standard error

    @classmethod
    def of(cls, losses: list[np.ndarray]) -> "Validation":
        """Summarize the per-target losses of all the validation windows."""
        sums, sizes = np.array([(x.sum(dtype=float), x.size) for x in losses]).T
        return cls(float(sums.sum() / sizes.sum()), 2 * (stderr_of_ratio(sums, sizes) or math.inf))


def choose_objective(plan: Plan) -> "Objective":
    future = plan.model.future
    if future and future.drafts_only:
        require(not plan.own.loss, "drafts_only has its own distillation loss. Drop loss=.")
        return Distillation(plan)
    return (MultiToken if plan.model.lookahead > 1 else Objective)(plan)


class Objective:
    """Next-token prediction, with the core's loss or a user's."""

    measures = "validation loss"

    def __init__(self, plan: Plan):
        self.plan = plan
        self.config = plan.model  # the model's config during training
        self.trains_trunk = not plan.freeze_trunk
        self.own_metrics: set[str] = set()
        if plan.own.loss:
            logits = jax.ShapeDtypeStruct((2, 3, plan.model.vocab_size), "float32")
            values = _as_metrics(jax.eval_shape(plan.own.loss, logits, jax.ShapeDtypeStruct((2, 3), "int32")))
            for name, value in values.items():
                shape = getattr(value, "shape", None)
                remedy = f"Return a {name} for each target."
                require(shape == (2, 3), f"For targets of shape (2, 3), the {name} had shape {shape}. {remedy}")
            self.own_metrics = set(values) - {"loss"}

    def model(self, params: Params) -> GPT:
        # With FSDP, make each device gather the weights. Otherwise XLA would gather the whole batch instead.
        model = assemble(self.config, devices.constrain(params, None), self.plan.own.model)
        model.kernels = replace(model.kernels, training=not self.config.plain)
        if self.plan.remat:
            rematerialize(model)
        return model

    def loss_fn(
        self, params: Params, micro_batch: Batch, rng: Array, batch: Batch, micro_batches: int
    ) -> tuple[Array, Metrics]:
        """Return a micro-batch's contribution to the batch's loss and metrics, including any auxiliary losses."""
        run = partial(self.run, micro_batch=micro_batch, rng=rng, batch=batch)
        (loss, metrics), aux_losses = with_aux_losses(run, self.model(params))
        for name, value in aux_losses.items():
            taken = name in metrics or BUILT_IN_METRICS.fullmatch(name)
            require(not taken, f"The AuxLoss {name!r} needs another name, because metrics.jsonl already uses this one.")
            metrics[name] = value / micro_batches
            loss += metrics[name]
        if self.plan.mean_targets:
            # Lines are batched by length. If each batch counted equally, the model would learn to prefer short lines.
            loss *= batch.loss_weights.sum() / self.plan.mean_targets
        return loss, metrics

    def run(self, model: GPT, micro_batch: Batch, rng: Array | None, batch: Batch) -> tuple[Array, Metrics]:
        return self.loss(model, model.forward(micro_batch.inputs, None, None, rng)[0], micro_batch, batch)

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        """Return the loss to minimize, and the metrics to log."""
        if not self.plan.own.loss:
            loss = next_token_loss(model, activations.features, micro_batch, batch.loss_weights.sum())
            return loss, {"loss": loss}
        values = _as_metrics(self.plan.own.loss(model.logits(activations.features), micro_batch.targets))
        weights = _position_weights(micro_batch, batch, 0)
        metrics = {name: jnp.where(weights > 0, weights * value, 0).sum() for name, value in values.items()}
        return metrics["loss"], metrics

    def trained_model(self, state: TrainState) -> GPT:
        """Return the current model with float32 arithmetic, as `load` would return it."""
        return assemble(replace(self.plan.model, dtype="float32"), state.params | state.frozen, self.plan.own.model)

    def window_stride(self, data: Data) -> int:
        """Return n such that validation during training scores every nth window, which is a fixed sample."""
        return math.ceil(len(data.val_store) / self.plan.val_tokens)

    def validate(self, state: TrainState, data: Data) -> Validation:
        try:
            scored = list(
                target_logprobs(self.trained_model(state), data.val_store, data.sliding, every=self.window_stride(data))
            )
        except NotFinite:
            return Validation(math.nan)
        require(scored, "The validation sample contains no target tokens. Raise --val-tokens.")
        return Validation.of([-logprobs for _, logprobs in scored])

    def exact_matches(self, state: TrainState, data: Data) -> dict[str, float]:
        """For prompt-completion examples, measure exact match on samples of the validation and training sets."""
        if not data.val_store.has_pairs:
            return {}
        stores = {"val_exact": (data.val_store, 1), "train_exact": (data.batches.store, 4)}
        model, window = self.trained_model(state), data.sliding.window
        return {
            name: exact_match(model, x, window, self.plan.val_tokens / n)
            for name, (x, n) in stores.items()
            if x.has_pairs
        }

    def report(self, state: TrainState, data: Data, progress: Reporter) -> Report:
        """Evaluate on all the validation data."""
        model, breakdown = self.trained_model(state), Breakdown(data.split.val, data.val_store)
        exact = exact_match(model, data.val_store, data.sliding.window) if data.val_store.has_pairs else None
        return evaluate(model, data.val_store, data.sliding, breakdown, progress), self.drafts(model, data), exact

    def drafts(self, model: GPT, data: Data) -> Drafts | None:
        return None


class MultiToken(Objective):
    """Multi-token prediction: look-ahead heads learn to predict the later tokens of the text.

    Each head is given the true token that the previous head had to predict (teacher forcing).
    """

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        def score(hidden: Array, targets: Array) -> tuple[Array, Array]:
            logits = model.logits(hidden)
            return cross_entropy(logits, targets), is_argmax(logits, targets)

        total, metrics = super().loss(model, activations, micro_batch, batch)
        ahead = _head_states(model, activations, micro_batch.targets)
        weight = 0.3 if isinstance(model.future, FutureEncoder) else 1.0  # the weight of the heads' mean loss
        for offset, hidden in enumerate(ahead, 1):
            losses, correct = model.kernels.in_chunks(
                model, score, hidden, jnp.roll(micro_batch.targets, -offset, axis=1)
            )
            weights = _position_weights(micro_batch, batch, offset)
            loss = (weights * losses).sum()
            metrics |= {f"loss_{offset + 1}": loss, f"accuracy_{offset + 1}": (weights * correct).sum()}
            total += weight / len(ahead) * loss
        if isinstance(model.future, Planner):
            ranking = model.future.ranker(activations.features)
            metrics["order_loss"] = token_order_loss(model, ranking, micro_batch, batch)
            total += metrics["order_loss"]
        return total, metrics

    def drafts(self, model: GPT, data: Data) -> Drafts | None:
        return _draft_metrics(model, data, self.window_stride(data))


class Distillation(Objective):
    """Distillation: draft heads learn to predict the frozen model's own predictions."""

    measures = "the heads' validation loss"

    def __init__(self, plan: Plan):
        super().__init__(plan)
        self.config = replace(plan.model, dropout=0.0)  # the frozen model runs as it does at inference
        self.trains_trunk = False

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        divergences, _ = guesses(model, activations, micro_batch.targets)
        losses = jnp.stack([(_position_weights(micro_batch, batch, n) * x).sum() for n, x in enumerate(divergences, 1)])
        return losses.mean(), {"loss": losses.mean()} | {f"loss_{n}": loss for n, loss in enumerate(losses, 2)}

    def validate(self, state: TrainState, data: Data) -> Validation:
        scored = _score_draft_windows(self.trained_model(state), data, self.window_stride(data))
        require(scored, "The validation text is too short for the look-ahead heads. Give more text.")
        return Validation.of([losses[counted > 0] for counted, losses, _ in scored])

    def drafts(self, model: GPT, data: Data) -> Drafts | None:
        return _draft_metrics(model, data, 1)


def token_order_loss(model: GPT, hidden: Array, micro_batch: Batch, batch: Batch) -> Array:
    """Return the token order prediction loss (after arXiv 2508.19228).

    One distribution must cover all the upcoming tokens, each e times as likely as the next. A look-ahead head can rely
    on the token that it is given. This loss has no teacher forcing, so the hidden state must encode the whole
    continuation.
    """

    def losses_of(hidden: Array, upcoming: Array) -> Array:
        return jax.vmap(cross_entropy, (None, -1), -1)(model.logits(hidden), upcoming)

    offsets = range(model.config.lookahead)
    upcoming = jnp.stack([jnp.roll(micro_batch.targets, -offset, axis=1) for offset in offsets], -1)
    weights = jnp.stack([_position_weights(micro_batch, batch, offset) for offset in offsets], -1)
    wanted = jax.nn.softmax(-jnp.array(offsets, float))
    return (weights * wanted * model.kernels.in_chunks(model, losses_of, hidden, upcoming)).sum()


def _as_metrics(returned: Any) -> Metrics:
    """Convert the result of a user's loss to a dictionary.

    The result is either the per-target losses, or a tuple of the losses and a dictionary of other per-target metrics.
    """
    paired = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
    losses, others = returned if paired else (returned, {})
    for name in others:
        is_free = isinstance(name, str) and not BUILT_IN_METRICS.fullmatch(name)
        require(is_free, f"The metric {name!r} needs another name: it must be a string, and not a built-in metric.")
    return {"loss": losses} | others


def _position_weights(micro_batch: Batch, batch: Batch, offset: int) -> Float[Array, "batch time"]:
    """Return each position's weight in the batch's mean loss on the token `offset` positions after its target."""
    time = micro_batch.loss_weights.shape[1]
    shifted = jnp.pad(micro_batch.loss_weights, ((0, 0), (0, offset)))[:, -time:]
    return shifted / jnp.maximum(1e-9, batch.loss_weights[:, offset:].sum())


def _head_states(model: GPT, trunk: Activations, targets: Int[Array, "batch time"]) -> list[Array]:
    """Return each look-ahead head's hidden state, with teacher forcing."""
    assert model.future
    hidden = [trunk.features]
    for head in range(model.config.lookahead - 1):
        given_tokens = jnp.roll(targets, -head, axis=1)
        hidden.append(model.future.look_ahead(model, head, hidden[-1], given_tokens, trunk.hidden_states))
    return hidden[1:]


def guesses(model: GPT, trunk: Activations, targets: Int[Array, "batch time"]) -> tuple[Array, Array]:
    """Return each head's KL divergence from the model's prediction, and each head's most likely token.

    Both arrays have the shape [heads, batch, time].
    """
    assert model.future
    wanted = jax.nn.log_softmax(model.future.logits(model, trunk.features) / TEMPERATURE)
    divergences, best = [], []
    for hidden in _head_states(model, trunk, targets):
        logits, wanted = model.future.logits(model, hidden), jnp.roll(wanted, -1, axis=1)
        divergences.append((jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits / TEMPERATURE))).sum(-1))
        best.append(logits.argmax(-1))
    return jnp.stack(divergences), jnp.stack(best)


@jax.jit
def _score_drafts(model: GPT, tokens: Int[Array, "1 time+1"]) -> tuple[Array, Array]:
    trunk = model.forward(tokens[:, :-1])[0]
    losses, best = guesses(model, trunk, tokens[:, 1:])
    chosen = model.logits(trunk.features).argmax(-1)  # over the whole vocabulary, not only the draft vocabulary
    return losses, best == jnp.stack([jnp.roll(chosen, -1 - head, axis=1) for head in range(len(best))])


def _score_draft_windows(model: GPT, data: Data, every: int) -> list[np.ndarray]:
    """Score the heads' drafts on one in `every` of the validation sequences.

    For each sequence, return a mask of the drafts that count, their losses, and whether they are correct. In
    prompt-completion examples and chats, only the answers count. The list is empty if some head has no target.
    """
    store, context, heads = data.val_store, data.batches.context, model.config.lookahead - 1
    if store.has_loss_mask:
        spans = [(document.begin, document.end) for document in store.documents()]
    else:
        spans = [(begin, len(store)) for begin in range(0, len(store) - heads - 1, context)]
    scored = []
    for begin, end in spans[::every]:
        targets = min(context, end - 1 - begin)
        counts = store.mask(begin + 1, context + heads) & (np.arange(context + heads) < targets)
        counted = np.array([counts[n : n + context] for n in range(1, heads + 1)])
        if not store.has_loss_mask:
            counted &= counted[-1]  # count only the positions where every head has a target
        losses, correct = map(devices.to_host, _score_drafts(model, store.tokens(np.array([begin]), context + 1)))
        scored.append(np.array([counted, losses[:, 0] * counted, correct[:, 0] * counted]))
    return scored if scored and np.dstack(scored)[0].any(1).all() else []


def _draft_metrics(model: GPT, data: Data, every: int) -> Drafts | None:
    if not (scored := _score_draft_windows(model, data, every)):
        return None
    counted, losses, correct = np.dstack(scored)
    accuracy, loss = correct.sum(1) / counted.sum(1), losses.sum() / counted.sum()
    return Drafts(accuracy.tolist(), 1 + float(correct.cumprod(0).sum() / counted[0].sum()), float(loss))
