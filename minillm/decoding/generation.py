"""From prompts to completions, whole or as they come."""

from collections.abc import Iterator, Sequence

from minillm.decoding.decoder import Completion, Decoder, Options, encode_prompts
from minillm.decoding.strategies import Strategy, explains_strategy_keywords
from minillm.storage.checkpoint import Checkpoint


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
    return Decoder(checkpoint, encode_prompts(checkpoint, prompts), options).completions(prompts) if prompts else []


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
    return Decoder(checkpoint, encode_prompts(checkpoint, [prompt]), options).pieces()
