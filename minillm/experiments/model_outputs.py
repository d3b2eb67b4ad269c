"""Identifying a model's code by its outputs on fixed test inputs.

A checkpoint stores a few log-probabilities, and any code that reproduces them may load it, so a refactoring is allowed.
An imported model has no such record. It must reproduce the outputs of the reference implementation in stock.py.
"""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from minillm.core.parameters import params_of
from minillm.experiments import stock
from minillm.experiments.check_cache import cached_result, compile_check, trace_check, weights_key
from minillm.experiments.model_class import assemble, code_fingerprint
from minillm.model import GPT
from minillm.system import devices, hardware
from minillm.tokenization.tokenizer import Tokenizer

Predictions = dict[str, float]  # by position, or by "token:position" in the text that tests a special token
LONGEST, SHORT = 1024, 32  # the number of tokens in the main test text, and in each of the others
TOLERANCE = 5e-5  # relative to a log-probability, to allow for another device's rounding


def record_outputs(model: GPT, tokenizer: Tokenizer) -> Predictions:
    """Return the outputs that a checkpoint stores."""
    return predictions(model, *_test_inputs(model, tokenizer))


def _test_inputs(model: GPT, tokenizer: Tokenizer) -> tuple[int, list[int]]:
    """Return the length of the main text, and the tokens that a model is most likely to treat specially."""
    special = {0, model.config.vocab_size - 1, tokenizer.start, *tokenizer.ends}
    return min(model.config.context, LONGEST), sorted(special)


def matches_outputs(
    model: GPT, tokenizer: Tokenizer, stored: Predictions | None, fingerprint: str | None = None
) -> bool:
    """Return whether the model reproduces `stored` or, if that is None, the reference implementation.

    `fingerprint` is the hash of the forward pass that computed `stored`. If it is unchanged, nothing needs to run.
    """
    now, (length, special) = code_fingerprint(model.config, type(model)), _test_inputs(model, tokenizer)
    if stored == {} or now == fingerprint:  # formats 1 and 2 stored no outputs for a user's class
        return True
    if stored:
        length = max(int(key) for key in stored if ":" not in key) + 1
        special = sorted({int(key.partition(":")[0]) for key in stored if ":" in key})

    def check() -> bool:
        outputs = predictions(model, length, special)
        return outputs_agree(stored, outputs) if stored else matches_reference(model, outputs, length, special)

    return cached_result(check, now, stored, special, weights_key(model))


def matches_reference(
    model: GPT, outputs: Predictions, length: int, special: Iterable[int], tolerance: float = TOLERANCE
) -> bool:
    try:
        return outputs_agree(predictions(model, length, special, use_reference=True), outputs, tolerance)
    except (KeyError, ValueError):  # the weights do not fit the reference architecture
        return False


def is_causal(model: GPT, length: int, outputs: Predictions) -> bool:
    """Return whether changing the end of the main test text leaves all the earlier `outputs` unchanged."""
    text = synthetic_tokens(length, model.config.vocab_size)
    for last in list(map(int, outputs))[:-1:5]:
        after = _logprobs(model, text, inputs=(text + (np.arange(len(text)) > last)) % model.config.vocab_size)
        if any(abs(after[key] - outputs[key]) > 1e-4 for key in outputs if int(key) <= last):
            return False
    return True


def predictions(model: GPT, length: int, special: Iterable[int] = (), use_reference: bool = False) -> Predictions:
    """Return log-probabilities on the main test text, and on a short text for each special token.

    The short text has the special token at the start, on its own, and twice in a row.
    """
    text = synthetic_tokens(length, model.config.vocab_size)
    found = _logprobs(model, text, use_reference)
    for token in special:
        own = text[: SHORT + 1].copy()
        own[own == token] = (token + 1) % model.config.vocab_size
        own[[position for position in (1, 5, 6, 17) if position < length]] = token
        own[0] = own[0] if 1 < length <= 5 else token
        found |= {f"{token}:{position}": x for position, x in _logprobs(model, own, use_reference).items()}
    return found


def synthetic_tokens(length: int, vocab_size: int) -> np.ndarray:
    """Return `length` input tokens, and one more as the last target."""
    return np.arange(length + 1) ** 2 * 31 // 7 % vocab_size


def _logprobs(
    model: GPT, text: np.ndarray, use_reference: bool = False, inputs: np.ndarray | None = None
) -> Predictions:
    """Score 16 tokens of the text. They are kept separate, because a small change could cancel out in their mean."""
    config, params = replace(model.config, dtype="float32"), params_of(model)
    positions, inputs = np.linspace(0, len(text) - 2, 16, dtype=int), (text if inputs is None else inputs)[:-1]
    if use_reference:
        logits = stock.logits(config, devices.to_host_arrays(params), inputs, positions)
    else:
        if device := hardware.exact_device():
            params = jax.device_put(devices.to_host_arrays(params), device)
        arguments = assemble(config, params, type(model)), inputs[None], positions
        logits = devices.to_host(compile_check(trace_check(_logits, *arguments))(*arguments))
    logits = logits.astype(float) - logits.max(-1, keepdims=True)
    chosen = logits[np.arange(16), text[positions + 1]] - np.log(np.exp(logits).sum(-1))
    return dict(zip(map(str, positions), chosen.tolist(), strict=True))


@jax.jit
def _logits(model: GPT, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    return model.logits(model.forward(tokens)[0].features[:, positions])[0]


def outputs_agree(before: Predictions, now: Predictions, tolerance: float = TOLERANCE) -> bool:
    return bool(np.allclose([now[key] for key in before], list(before.values()), tolerance, tolerance, equal_nan=True))
