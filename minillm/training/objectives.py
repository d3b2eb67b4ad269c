"""What a run trains, minimises and validates by: the next token, several tokens, or a frozen model's own guesses."""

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

TEMPERATURE = 0.5  # of both sides in drafting's loss. A draft counts only if it is the model's choice: the top matters.
OUR_METRICS = re.compile(
    r"step|loss|val_loss|(val|train)_exact|order_loss|learning_rate|gradient_norm|tokens|flops|seconds|(loss|accuracy)_\d+"
)


@dataclass(frozen=True)
class Drafts:
    """On validation text. Each head is told the text's tokens up to the one that it guesses."""

    accuracy: list[float]  # how often each head's guess was the model's own likeliest token
    tokens_per_pass: float  # 1, and the guesses that were right along with all before them
    loss: float


Report = tuple[Evaluation, Drafts | None, float | None]  # the last is `exact`


class Validation(NamedTuple):
    loss: float
    noise: float = math.inf  # how far another sample of the same text could move it: twice its standard error

    @classmethod
    def of(cls, losses: list[np.ndarray]) -> "Validation":
        """From those of each window's targets."""
        sums, sizes = np.array([(x.sum(dtype=float), x.size) for x in losses]).T
        return cls(float(sums.sum() / sizes.sum()), 2 * (stderr_of_ratio(sums, sizes) or math.inf))


def choose_objective(plan: Plan) -> "Objective":
    future = plan.model.future
    if future and future.drafts_only:
        require(not plan.own.loss, "drafts_only has its own loss, on the model's predictions. Drop loss=.")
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
            values = _named(jax.eval_shape(plan.own.loss, logits, jax.ShapeDtypeStruct((2, 3), "int32")))
            for name, value in values.items():
                shape = getattr(value, "shape", None)
                remedy = f"Return a {name} for each target."
                require(shape == (2, 3), f"For targets of shape (2, 3), the {name} had {shape}. {remedy}")
            self.own_metrics = set(values) - {"loss"}

    def model(self, params: Params) -> GPT:
        # Under FSDP each device gathers the weights. Left to itself, XLA would gather every device's rows instead.
        model = assemble(self.config, devices.constrain(params, None), self.plan.own.model)
        model.kernels = replace(model.kernels, training=not self.config.plain)
        if self.plan.remat:
            rematerialize(model)
        return model

    def loss_fn(
        self, params: Params, micro_batch: Batch, rng: Array, batch: Batch, micro_batches: int
    ) -> tuple[Array, Metrics]:
        """Return a micro-batch's part of the batch's loss and metrics, including any auxiliary losses."""
        run = partial(self.run, micro_batch=micro_batch, rng=rng, batch=batch)
        (loss, metrics), aux_losses = with_aux_losses(run, self.model(params))
        for name, value in aux_losses.items():
            taken = name in metrics or OUR_METRICS.fullmatch(name)
            require(not taken, f"The AuxLoss {name!r} needs another name, since metrics.jsonl has that one already.")
            metrics[name] = value / micro_batches
            loss += metrics[name]
        if self.plan.mean_targets:
            # Lines are batched by length. If each batch counted equally, the model would learn to prefer short lines.
            loss *= batch.loss_weights.sum() / self.plan.mean_targets
        return loss, metrics

    def run(self, model: GPT, micro_batch: Batch, rng: Array | None, batch: Batch) -> tuple[Array, Metrics]:
        return self.loss(model, model.forward(micro_batch.inputs, None, None, rng)[0], micro_batch, batch)

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        """What is minimised, and what is logged."""
        if not self.plan.own.loss:
            loss = next_token_loss(model, activations.features, micro_batch, batch.loss_weights.sum())
            return loss, {"loss": loss}
        values = _named(self.plan.own.loss(model.logits(activations.features), micro_batch.targets))
        shares = _shares(micro_batch, batch, 0)
        metrics = {name: jnp.where(shares > 0, shares * value, 0).sum() for name, value in values.items()}
        return metrics["loss"], metrics

    def trained_model(self, state: TrainState) -> GPT:
        """With float32 arithmetic, as `load` would give it."""
        return assemble(replace(self.plan.model, dtype="float32"), state.params | state.frozen, self.plan.own.model)

    def one_in(self, data: Data) -> int:
        """Validations on the way score a fixed sample of the windows."""
        return math.ceil(len(data.val_store) / self.plan.val_tokens)

    def validate(self, state: TrainState, data: Data) -> Validation:
        try:
            scored = list(
                target_logprobs(self.trained_model(state), data.val_store, data.sliding, every=self.one_in(data))
            )
        except NotFinite:
            return Validation(math.nan)
        require(scored, "The sample of the validation text holds no target. Raise --val-tokens.")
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
    """Look-ahead heads learn the text's later tokens. Each is given the true one that the one before had to predict."""

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        def score(hidden: Array, targets: Array) -> tuple[Array, Array]:
            logits = model.logits(hidden)
            return cross_entropy(logits, targets), is_argmax(logits, targets)

        total, metrics = super().loss(model, activations, micro_batch, batch)
        ahead = _ahead(model, activations, micro_batch.targets)
        weight = 0.3 if isinstance(model.future, FutureEncoder) else 1.0  # of the heads' mean loss
        for offset, hidden in enumerate(ahead, 1):
            losses, right = model.kernels.in_chunks(
                model, score, hidden, jnp.roll(micro_batch.targets, -offset, axis=1)
            )
            shares = _shares(micro_batch, batch, offset)
            loss = (shares * losses).sum()
            metrics |= {f"loss_{offset + 1}": loss, f"accuracy_{offset + 1}": (shares * right).sum()}
            total += weight / len(ahead) * loss
        if isinstance(model.future, Planner):
            ranking = model.future.ranker(activations.features)
            metrics["order_loss"] = token_order_loss(model, ranking, micro_batch, batch)
            total += metrics["order_loss"]
        return total, metrics

    def drafts(self, model: GPT, data: Data) -> Drafts | None:
        return _assess(model, data, self.one_in(data))


class Distillation(Objective):
    """A drafter learns what the frozen model itself will predict."""

    measures = "the heads' validation loss"

    def __init__(self, plan: Plan):
        super().__init__(plan)
        self.config = replace(plan.model, dropout=0.0)  # the model runs as it decodes
        self.trains_trunk = False

    def loss(self, model: GPT, activations: Activations, micro_batch: Batch, batch: Batch) -> tuple[Array, Metrics]:
        divergences, _ = guesses(model, activations, micro_batch.targets)
        losses = jnp.stack([(_shares(micro_batch, batch, n) * x).sum() for n, x in enumerate(divergences, 1)])
        return losses.mean(), {"loss": losses.mean()} | {f"loss_{n}": loss for n, loss in enumerate(losses, 2)}

    def validate(self, state: TrainState, data: Data) -> Validation:
        judged = _judge_windows(self.trained_model(state), data, self.one_in(data))
        require(judged, "The validation text is too short to guess ahead in. Give more text.")
        return Validation.of([losses[counted > 0] for counted, losses, _ in judged])

    def drafts(self, model: GPT, data: Data) -> Drafts | None:
        return _assess(model, data, 1)


def token_order_loss(model: GPT, hidden: Array, micro_batch: Batch, batch: Batch) -> Array:
    """One distribution must hold all the coming tokens, each e times as likely as the next (after arXiv 2508.19228).

    A head can follow on from the token that it is told. This is told nothing, so it has to see the whole way.
    """

    def losses_of(hidden: Array, coming: Array) -> Array:
        return jax.vmap(cross_entropy, (None, -1), -1)(model.logits(hidden), coming)

    offsets = range(model.config.lookahead)
    coming = jnp.stack([jnp.roll(micro_batch.targets, -offset, axis=1) for offset in offsets], -1)
    shares = jnp.stack([_shares(micro_batch, batch, offset) for offset in offsets], -1)
    wanted = jax.nn.softmax(-jnp.array(offsets, float))
    return (shares * wanted * model.kernels.in_chunks(model, losses_of, hidden, coming)).sum()


def _named(returned: Any) -> Metrics:
    """What a user's loss gave: the losses, or those and a dictionary of other values for each target."""
    paired = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
    losses, others = returned if paired else (returned, {})
    for name in others:
        is_free = isinstance(name, str) and not OUR_METRICS.fullmatch(name)
        require(is_free, f"The metric {name!r} needs another name: it must be text, and none of ours.")
    return {"loss": losses} | others


def _shares(micro_batch: Batch, batch: Batch, offset: int) -> Float[Array, "batch time"]:
    """Each position's share in the batch's mean loss on the token `offset` places after its target."""
    time = micro_batch.loss_weights.shape[1]
    shifted = jnp.pad(micro_batch.loss_weights, ((0, 0), (0, offset)))[:, -time:]
    return shifted / jnp.maximum(1e-9, batch.loss_weights[:, offset:].sum())


def _ahead(model: GPT, trunk: Activations, targets: Int[Array, "batch time"]) -> list[Array]:
    """Each head's hidden state."""
    assert model.future
    hidden = [trunk.features]
    for head in range(model.config.lookahead - 1):
        told = jnp.roll(targets, -head, axis=1)
        hidden.append(model.future.look_ahead(model, head, hidden[-1], told, trunk.hidden_states))
    return hidden[1:]


def guesses(model: GPT, trunk: Activations, targets: Int[Array, "batch time"]) -> tuple[Array, Array]:
    """Each head's KL divergence from the model's prediction, and its likeliest token. Both are [heads, batch, time]."""
    assert model.future
    wanted = jax.nn.log_softmax(model.future.logits(model, trunk.features) / TEMPERATURE)
    divergences, best = [], []
    for hidden in _ahead(model, trunk, targets):
        logits, wanted = model.future.logits(model, hidden), jnp.roll(wanted, -1, axis=1)
        divergences.append((jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits / TEMPERATURE))).sum(-1))
        best.append(logits.argmax(-1))
    return jnp.stack(divergences), jnp.stack(best)


@jax.jit
def _judge(model: GPT, tokens: Int[Array, "1 time+1"]) -> tuple[Array, Array]:
    trunk = model.forward(tokens[:, :-1])[0]
    losses, best = guesses(model, trunk, tokens[:, 1:])
    chosen = model.logits(trunk.features).argmax(-1)  # of the whole vocabulary
    return losses, best == jnp.stack([jnp.roll(chosen, -1 - head, axis=1) for head in range(len(best))])


def _judge_windows(model: GPT, data: Data, every: int) -> list[np.ndarray]:
    """Which guesses count, their losses and which are right, on one in `every` of the validation text's sequences.

    Of pairs and chats, only the answers count. It is empty if some head has nothing to guess.
    """
    store, context, heads = data.val_store, data.batches.context, model.config.lookahead - 1
    if store.has_loss_mask:
        spans = [(document.begin, document.end) for document in store.documents()]
    else:
        spans = [(begin, len(store)) for begin in range(0, len(store) - heads - 1, context)]
    judged = []
    for begin, end in spans[::every]:
        targets = min(context, end - 1 - begin)
        counts = store.mask(begin + 1, context + heads) & (np.arange(context + heads) < targets)
        counted = np.array([counts[n : n + context] for n in range(1, heads + 1)])
        if not store.has_loss_mask:
            counted &= counted[-1]  # where every head has something to guess
        losses, right = map(devices.to_host, _judge(model, store.tokens(np.array([begin]), context + 1)))
        judged.append(np.array([counted, losses[:, 0] * counted, right[:, 0] * counted]))
    return judged if judged and np.dstack(judged)[0].any(1).all() else []


def _assess(model: GPT, data: Data, every: int) -> Drafts | None:
    if not (judged := _judge_windows(model, data, every)):
        return None
    counted, losses, right = np.dstack(judged)
    accuracy, loss = right.sum(1) / counted.sum(1), losses.sum() / counted.sum()
    return Drafts(accuracy.tolist(), 1 + float(right.cumprod(0).sum() / counted[0].sum()), float(loss))
