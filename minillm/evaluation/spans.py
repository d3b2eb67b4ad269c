"""Scoring spans: computing the log-probabilities of the last tokens of many sequences.

Sequences are batched by length, and padded so that only a few shapes have to be compiled.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm.core.kernels import padded_length
from minillm.core.kv_cache import KVCache, Mask
from minillm.core.loss import cross_entropy, token_losses
from minillm.core.positions import Positions
from minillm.errors import NotFinite, require
from minillm.evaluation.packing import PackedSequence, Span, pack
from minillm.experiments.kv_check import works_with_cache
from minillm.fast.kernels import is_argmax
from minillm.model import GPT, ModelConfig
from minillm.system import devices, hardware
from minillm.system.progress import log

TOKENS_PER_GROUP = 2**19  # spans are sorted and scored in groups of this many tokens, to bound memory use


class Scored(NamedTuple):
    logprobs: np.ndarray  # the log-probability of each target
    greedy: bool  # whether every target was the most likely token; computed only with `judge=True`


def pad_each(spans: list[Span], longest: int) -> list[PackedSequence]:
    """Put each span in a sequence of its own. The model is causal, so padding on the right cannot affect the scores."""
    rows, least = [], min(64, padded_length(max((len(span.tokens) - 1 for span in spans), default=1), 16))
    for index, (tokens, targets) in enumerate(spans):
        fed = len(tokens) - 1
        picks = np.arange(fed - targets, fed)
        length = min(longest, padded_length(fed, least))
        rows.append(PackedSequence(length, tokens[:-1], None, picks, tokens[-targets:], {index: slice(targets)}))
    return rows


def score_spans(
    model: GPT,
    spans: Iterable[Span],
    longest: int,
    report: Callable[[int], object] = lambda done: None,
    *,
    share: bool = False,
    judge: bool = False,
    batch_size: int | None = None,
) -> Iterator[Scored]:
    """Yield the scores of the spans, in order.

    With `share`, spans are packed so that a common prefix is computed only once. With `judge`, `Scored.greedy` is
    computed too. `report` is called with the number of spans that have been scored so far.
    """
    alone, model = model, jax.device_put(model, devices.split_along(None))
    done, free, share = 0, devices.memory_free((alone, model)), share and not model.config.plain
    for group in _groups(spans):
        results: dict[int, Scored] = {}
        if share and group and not works_with_cache(alone, max(len(x.tokens) for x in group), tree=True):
            log.warning("This model gives different results with sequence packing, so each text is scored separately.")
            share = False
        for batch, size in _batches(pack(group) if share else pad_each(group, longest), model.config, batch_size):
            with devices.explain_memory("Lower eval's --batch-size or --window."):
                scored = _score_batch(model, batch, size, judge, free, may_split=not batch_size)
            for row, (own_losses, own_correct) in zip(batch, scored, strict=True):
                for index, picks in row.spans.items():
                    results[index] = Scored(-own_losses[picks], bool(own_correct[picks].all()))
            report(done + len(results))
        if not all(np.isfinite(result.logprobs).all() for result in results.values()):
            raise NotFinite
        yield from (results[index] for index in range(len(group)))
        done += len(group)


def _groups(spans: Iterable[Span]) -> Iterator[list[Span]]:
    group, size = [], 0
    for span in spans:
        group.append(span)
        size += max(64, len(span.tokens))
        if size >= TOKENS_PER_GROUP:
            yield group
            group, size = [], 0
    yield group


def _batches(
    rows: list[PackedSequence], config: ModelConfig, batch_size: int | None
) -> Iterator[tuple[list[PackedSequence], int]]:
    """Yield batches of sequences that have the same padded length, each with the batch size to pad it to."""
    count = hardware.device_count()
    rows = sorted(rows, key=lambda row: (row.length, len(row.picks)))
    for length, grouped in groupby(rows, lambda row: row.length):
        alike = list(grouped)
        fitting = max(1, hardware.tokens_at_once(config.width) // length)
        # If there are only a few sequences, use a smaller batch.
        size = batch_size or count * min(fitting, padded_length(-(-len(alike) // count), 1))
        remaining = iter(alike)
        while batch := list(islice(remaining, size)):
            yield batch, size


def _score_batch(
    model: GPT, batch: list[PackedSequence], size: int, judge: bool, free: float, may_split: bool
) -> list[tuple]:
    """Return each sequence's losses, and whether each of its targets was the most likely token.

    A batch that does not fit in memory is split in half, recursively.
    """

    def stacked(arrays: list[np.ndarray], length: int) -> Array:
        table = np.zeros((size, length), np.int32)
        for row, values in zip(table, arrays, strict=False):
            row[: len(values)] = values
        return devices.place(table, devices.split_along(0))

    length = batch[0].length
    picked = min(length, padded_length(max(len(row.picks) for row in batch), 8))
    trees = [row.tree for row in batch if row.tree is not None]
    tree = [stacked(list(parts), length) for parts in zip(*trees, strict=True)]
    tokens = stacked([row.tokens for row in batch], length)
    picks, targets = stacked([row.picks for row in batch], picked), stacked([row.targets for row in batch], picked)
    trunk = final_hidden_states.lower(model, tokens, *tree)
    needed = devices.memory_needed(trunk.compile)
    if needed <= free:
        head = losses_at.lower(model, trunk.compile().out_info, picks, targets, judge)
        needed = devices.memory_needed(head.compile)
    if needed <= free:
        hidden = trunk.compile()(model, tokens, *tree)
        losses, correct = map(devices.to_host, head.compile()(model, hidden, picks, targets))
        return list(zip(losses, correct, strict=True))[: len(batch)]
    count = hardware.device_count()
    sizes = devices.describe_memory_shortage(needed, free)
    require(may_split, f"--batch-size {size} {sizes}. Lower it, or remove the flag.")
    require(size > count, f"Scoring one text of {length:,} tokens {sizes}. Lower --window, or use --dtype bfloat16.")
    half = (size // count + 1) // 2 * count
    _log_once(f"{size} texts of {length:,} tokens do not fit in memory, so the batch size is reduced to {half}.")
    parts = (batch[begin : begin + half] for begin in range(0, len(batch), half))
    return [scored for part in parts for scored in _score_batch(model, part, half, judge, free, may_split)]


_log_once = functools.cache(log.info)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _PackingMask(KVCache):
    """A KV cache that keeps no history. Its only purpose is to pass the mask of a packed sequence to attention."""

    mask: Mask

    def update(self, k: Array, v: Array, positions: Positions) -> tuple[Self, Mask]:
        return replace(self, k=k, v=v), self.mask


@jax.jit
def final_hidden_states(
    model: GPT, tokens: Int[Array, "batch time"], positions: Array | None = None, ends: Array | None = None
) -> Float[Array, "batch time width"]:
    """Return the final hidden states. In a packed sequence, slot i is visible to the slots from i to ends[i] - 1."""
    if ends is None:
        return model.forward(tokens)[0].features
    place = jnp.arange(tokens.shape[1])
    mask = (place == place[:, None]) | ((place <= place[:, None]) & (place[:, None] < ends[:, None]))
    caches = model.forward(tokens[:1, :1])[1]  # only to count the caches, since a model may run a block twice
    return model.forward(tokens, positions, [_PackingMask(place, place, mask)] * len(caches))[0].features


@functools.partial(jax.jit, static_argnames="judge")
def losses_at(
    model: GPT, hidden: Array, picks: Int[Array, "batch picks"], targets: Array, judge: bool = True
) -> tuple[Array, Array]:
    """Return the loss at each position in `picks`, and whether its target was the most likely token.

    Logits are computed only at those positions. The second result takes an extra pass over the logits, so it is all
    False unless `judge` is set.
    """

    def score(hidden: Array, targets: Array) -> tuple[Array, Array]:
        logits = model.logits(hidden)
        return cross_entropy(logits, targets), is_argmax(logits, targets)

    features = jnp.take_along_axis(hidden, picks[..., None], axis=1)
    if judge:
        return model.kernels.in_chunks(model, score, features, targets)
    return token_losses(model, features, targets), targets < 0
