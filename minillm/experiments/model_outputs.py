"""Whether today's code computes what a checkpoint's did, judged by its predictions on made-up texts.

A model from outside has no record of its code, and a tidier version of that code should still open it.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from minillm.core.gpt import GPT
from minillm.experiments import source, stock
from minillm.experiments.model_class import assemble, notice_edits, params_of
from minillm.system import devices, hardware
from minillm.tokenization.tokenizer import Tokenizer

Predictions = dict[str, float]  # by their place; in a text around one token, by "token:place"
LONGEST, SHORT = 1024, 32  # tokens of the plain text, and of each other one
TOLERANCE = 5e-5  # of a log-probability's size, for another device's rounding


def special_tokens(model: GPT, tokenizer: Tokenizer) -> list[int]:
    """Those that a model's code is likeliest to treat in a way of their own."""
    return sorted({0, model.config.vocab_size - 1, tokenizer.start, *tokenizer.ends})


def record(model: GPT, tokenizer: Tokenizer) -> Predictions | None:
    """What a checkpoint stores, which is None for the stock architecture."""
    if source.is_stock(model):
        return None
    return predictions(model, min(model.config.context, LONGEST), special_tokens(model, tokenizer))


def predictions(model: GPT, length: int, special: Iterable[int] = (), as_stock: bool = False) -> Predictions:
    """On a plain text, and for each special token on a short one that has it first, alone and twice running."""
    text = made_up_text(length, model.config.vocab_size)
    found = logprobs(model, text, as_stock)
    for token in special:
        own = text[: SHORT + 1].copy()
        own[own == token] = (token + 1) % model.config.vocab_size
        own[[place for place in (1, 5, 6, 17) if place < length]] = token
        own[0] = own[0] if 1 < length <= 5 else token
        found |= {f"{token}:{place}": x for place, x in logprobs(model, own, as_stock).items()}
    return found


def made_up_text(length: int, vocab_size: int) -> np.ndarray:
    """So many tokens to feed, and one more to predict."""
    return np.arange(length + 1) ** 2 * 31 // 7 % vocab_size


def logprobs(model: GPT, text: np.ndarray, as_stock: bool = False, fed: np.ndarray | None = None) -> Predictions:
    """Of 16 of its tokens, each on its own, since a small change to a model would cancel in their mean."""
    config, params = replace(model.config, dtype="float32"), params_of(model)
    places, fed = np.linspace(0, len(text) - 2, 16, dtype=int), (text if fed is None else fed)[:-1]
    if as_stock:
        logits = stock.logits(config, params, fed, places)
    else:
        if device := hardware.exact_device():
            params = jax.device_put({name: devices.to_host(x) for name, x in params.items()}, device)
        with jax.default_matmul_precision("highest"):  # or a GPU would round a user's own products
            logits = devices.to_host(_logits(assemble(config, params, type(model)), fed[None], places))
    logits = logits.astype(float) - logits.max(-1, keepdims=True)
    chosen = logits[np.arange(16), text[places + 1]] - np.log(np.exp(logits).sum(-1))
    return dict(zip(map(str, places), chosen.tolist(), strict=True))


@jax.jit
def _logits(model: GPT, tokens: jax.Array, places: jax.Array) -> jax.Array:
    return model.logits(model.forward(tokens)[0].features[:, places])[0]


def computes(model: GPT, tokenizer: Tokenizer, stored: Predictions | None) -> bool:
    """Whether the model gives what `record` stored."""
    is_stock = notice_edits(model.config, type(model)) == "stock" and source.is_stock(model)
    if stored == {} or (stored is None and is_stock):  # formats 1 and 2 stored nothing of a user's class
        return True
    if stored is None:
        length, special = min(model.config.context, LONGEST), special_tokens(model, tokenizer)
        try:
            expected = predictions(model, length, special, as_stock=True)
        except (KeyError, ValueError):
            return False
        return _agree(expected, predictions(model, length, special))
    length = max(int(place) for place in stored if ":" not in place) + 1
    special = list({int(place.partition(":")[0]) for place in stored if ":" in place})
    if is_stock and _agree(stored, predictions(model, length, special, as_stock=True)):  # nothing to compile
        return True
    return _agree(stored, predictions(model, length, special))


def _agree(before: Predictions, now: Predictions) -> bool:
    return all(is_close(before[place], now[place], TOLERANCE) for place in before)


def is_close(before: float, now: float, tolerance: float) -> bool:
    return math.isclose(before, now, rel_tol=tolerance, abs_tol=tolerance) or (math.isnan(before) and math.isnan(now))


def is_causal(model: GPT, length: int) -> bool:
    """Whether changing a text's end leaves every prediction before it as it was."""
    text = made_up_text(min(length, LONGEST), model.config.vocab_size)
    before = logprobs(model, text)
    for last in list(map(int, before))[:-1:5]:
        changed = (text + (np.arange(len(text)) > last)) % model.config.vocab_size
        after = logprobs(model, text, fed=changed)
        if any(abs(after[place] - before[place]) > 1e-4 for place in before if int(place) <= last):
            return False
    return True
