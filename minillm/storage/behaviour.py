"""Whether today's code computes what a checkpoint's did, judged by its predictions on a made-up text.

A hash of the source would say no to a tidier version, and yes after a change to a function's arguments.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from minillm.model import source
from minillm.model.gpt import GPT
from minillm.model.weights import assemble, notice_edits, params_of
from minillm.storage import stock
from minillm.system import devices

Figures = dict[str, float]
LONGEST = 1024  # tokens of that text
TOLERANCE = 5e-5  # of a log-probability's size, for another device's rounding
# Of the figures of a training step. Any other is a loss. Each is relative for a figure above 1.
STEP_TOLERANCES = {"batches": 0, "schedule": 1e-6, "initial weights": 1e-5, "gradient": 1e-3, "optimizer": 1e-3}


def record(model: GPT) -> Figures | None:
    """What a checkpoint stores: predictions by position, or None for the stock architecture."""
    return None if source.is_stock(model) else predictions(model, min(model.config.context, LONGEST))


def predictions(model: GPT, length: int, changed_from: int | None = None, as_stock: bool = False) -> Figures:
    """A few log-probabilities, since a small change to a model would cancel in their mean.

    With `changed_from`, the model is fed other tokens from that position on.
    """
    config = replace(model.config, dtype="float32")
    text = np.arange(length + 1) ** 2 * 31 // 7
    fed = (text[:-1] + (np.arange(length) >= (changed_from or length))) % config.vocab_size
    places = np.linspace(0, length - 1, 16, dtype=int)
    if as_stock:
        logits = stock.logits(config, params_of(model), fed, places)
    else:
        with jax.default_matmul_precision("highest"):  # or a GPU would round a user's own products
            logits = devices.to_host(_logits(assemble(config, params_of(model), type(model)), fed[None], places))
    logits = logits.astype(float) - logits.max(-1, keepdims=True)
    logprobs = logits[np.arange(16), text[places + 1] % config.vocab_size] - np.log(np.exp(logits).sum(-1))
    return dict(zip(map(str, places), logprobs.tolist(), strict=True))


@jax.jit
def _logits(model: GPT, tokens: jax.Array, places: jax.Array) -> jax.Array:
    return model.logits(model.forward(tokens)[0].features[:, places])[0]


def computes(model: GPT, stored: Figures | None) -> bool:
    """Whether the model gives what `record` stored."""
    is_stock = notice_edits(model.config, type(model)) == "stock" and source.is_stock(model)
    if stored == {} or (stored is None and is_stock):  # formats 1 and 2 stored nothing of a user's class
        return True
    if stored is None:
        length = min(model.config.context, LONGEST)
        try:
            expected = predictions(model, length, as_stock=True)
        except (KeyError, ValueError):
            return False
        return _agree(expected, predictions(model, length))
    length = max(map(int, stored)) + 1
    if is_stock and _agree(stored, predictions(model, length, as_stock=True)):  # nothing to compile
        return True
    return _agree(stored, predictions(model, length))


def _agree(before: Figures, now: Figures) -> bool:
    return all(_close(before[place], now[place], TOLERANCE) for place in before)


def _close(before: float, now: float, tolerance: float) -> bool:
    return math.isclose(before, now, rel_tol=tolerance, abs_tol=tolerance) or (math.isnan(before) and math.isnan(now))


def first_difference(before: Figures, now: Figures, tolerances: Mapping[str, float] = STEP_TOLERANCES) -> str | None:
    """Between two probes of training. The part of a name before any colon says what it measures."""
    for name in before | now:
        what, then, today = name.partition(":")[0], before.get(name, 0), now.get(name, 0)
        if not _close(then, today, tolerances.get(what, 2e-5)):
            if name not in before or name not in now:
                return f"it has {'gained' if name in now else 'lost'} the loss {name!r}"
            return f"a check of its {what} gave {then:.9g}, and now gives {today:.9g}"
    return None
