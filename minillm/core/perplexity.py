"""Perplexity: exp(total loss / number of targets). A perplexity of 30 is like choosing among 30 equally likely tokens.

A text can be longer than the model's context, so a window slides along it. Each token is scored in exactly one window,
and the tokens before it in that window are its context. A smaller stride gives each target more context, which lowers
the perplexity, but takes more forward passes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .errors import require
from .gpt import GPT
from .layers import check_token_ids
from .loss import token_losses


def perplexity(model: GPT, tokens: Sequence[int], window: int | None = None, stride: int | None = None) -> float:
    """Score every token except the first. The window defaults to the context, and the stride to half the window.

    The `minillm eval` command scores the same windows, but in batches and on several devices.
    """
    window = window or model.config.context
    stride = stride or max(1, window // 2)
    require(0 < stride <= window and len(tokens) > 1, "Give at least two tokens, and a stride from 1 to the window.")
    check_token_ids(np.array([tokens]), model.config.vocab_size)

    total_loss = 0.0
    for begin, end, num_targets in windows(0, 1, len(tokens), window, stride):
        # Pad the last window to the usual shape. Attention is causal, so padding at the end changes no prediction.
        padded = np.pad(tokens[begin:end], (0, window + 1 - (end - begin)))
        losses = np.asarray(window_losses(model, padded[None]))[0, : end - begin - 1]
        total_loss += losses[-num_targets:].sum(dtype=float)
    return to_perplexity(total_loss, len(tokens) - 1)


def to_perplexity(total_loss: float, num_targets: int) -> float:
    """Divide once, at the end. Averaging the windows' means would be wrong, since their numbers of targets differ."""
    return math.exp(total_loss / num_targets)


class Window(NamedTuple):
    """The tokens[begin:end] of a text. Only the last `num_targets` of them are scored."""

    begin: int
    end: int
    num_targets: int


def windows(begin: int, first_target: int, text_end: int, window: int, stride: int) -> Iterator[Window]:
    """Cover tokens[begin:text_end], scoring the tokens from `first_target` on. Any earlier tokens are a prompt.

    With a window of 4 and a stride of 2, the text abcdefghi gives aBCDE, cdeFG and efgHI, where capitals are scored.
    Each has window + 1 tokens, because the last one is only a target, and is not an input.
    """
    target = max(first_target, begin + 1)  # the next token to score; nothing predicts the very first token
    while target < text_end:
        end = min(begin + window + 1, text_end)
        if end > target:  # otherwise the window lies entirely inside the prompt
            yield Window(begin, end, end - target)
            target = end
        begin += stride


@jax.jit
def window_losses(model: GPT, tokens: Int[Array, "batch time+1"]) -> Float[Array, "batch time"]:
    activations, _ = model.forward(tokens[:, :-1])
    return token_losses(model, activations.features, tokens[:, 1:])
