"""From prompts to completions, whole or as they come."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from minillm.decoding.decoder import Decoder, Options
from minillm.decoding.strategies import Strategy, explains_strategy_keywords
from minillm.storage.checkpoint import Checkpoint
from minillm.system import hardware


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # only what is new, and nothing of a stop text
    tokens: list[int]  # without a closing end-of-text
    logprob: float  # of `tokens`, under the unfiltered model
    finish: str  # "end", "stop" or "length"
    tokens_per_pass: float | None = None  # when speculating


@explains_strategy_keywords
def generate(
    checkpoint: Checkpoint,
    prompts: str | Sequence[str],
    *,
    strategy: Strategy = Options.strategy,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    no_repeat_ngram: int = 0,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] = (),
    speculative: bool = False,
) -> list[Completion]:
    """Continue the prompts as one batch, by 100 tokens unless told otherwise. Without a seed, each call draws anew."""
    options = Options(strategy, max_new_tokens, seed, no_repeat_ngram, repetition_penalty, stop, speculative)
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        return []
    decoder = Decoder(checkpoint, prompts, options)
    while not decoder.finished():
        decoder.advance(16 if stop else 1024)  # only the host sees stop texts, and Ctrl-C
    rates = (decoder.length - decoder.prompt_length) / np.maximum(1, decoder.state.passes)
    return [
        Completion(prompt, row.text, row.tokens, row.logprob, str(row.finish), rate if speculative else None)
        for prompt, row, rate in zip(prompts, decoder.rows, rates.tolist(), strict=True)
    ]


@explains_strategy_keywords
def stream(
    checkpoint: Checkpoint,
    prompt: str,
    *,
    strategy: Strategy = Options.strategy,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    no_repeat_ngram: int = 0,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] = (),
    speculative: bool = False,
) -> Iterator[str]:
    """Yield `generate`'s text as it comes, in whole characters. Beam search knows its text only at the end."""
    options = Options(strategy, max_new_tokens, seed, no_repeat_ngram, repetition_penalty, stop, speculative)
    decoder = Decoder(checkpoint, [prompt], options)  # mistakes are refused now, not at the first piece

    def pieces() -> Iterator[str]:
        while not decoder.finished():
            shown = len(decoder.rows[0].text)
            decoder.advance(max(4, hardware.steps_between_checks()))
            if piece := decoder.rows[0].text[shown:]:
                yield piece

    return pieces()
