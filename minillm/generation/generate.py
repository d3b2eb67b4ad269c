"""`generate` and `stream`: the core's decoding loop and beam search, applied to text."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.core.beam import beam_search
from minillm.core.decode import decode, run_steps
from minillm.core.sampling import DecodingConfig
from minillm.errors import as_strings
from minillm.experiments.kv_check import Uncached, works_with_cache
from minillm.fast.weight_layout import with_transposed_weights
from minillm.generation import speculative
from minillm.generation.options import Beam, Keywords, Options, Sample, explains_strategy_keywords
from minillm.generation.stop_texts import stop_texts
from minillm.generation.texts import Completion, TextSequence, batches, begin_texts, report_outcome
from minillm.model import GPT
from minillm.system import devices, hardware
from minillm.system.progress import Reporter, log, quiet


@explains_strategy_keywords
def generate(
    checkpoint: Checkpoint,
    prompts: str | Sequence[str],
    *,
    samples: int = 1,
    progress: Reporter | bool = quiet,
    **keywords: Unpack[Keywords],
) -> list[Completion]:
    """Continue each prompt `samples` times. Without a seed, each call gives different samples."""
    options = Options(**keywords)
    texts = begin_texts(checkpoint, as_strings(prompts), options, samples)  # this tokenizes the prompts
    extend_all(checkpoint, texts, options, progress)
    report_outcome(texts, options)
    return [text.completion() for text in texts]


@explains_strategy_keywords
def stream(checkpoint: Checkpoint, prompt: str, **keywords: Unpack[Keywords]) -> Iterator[str]:
    """Yield the text as it is generated, in whole characters. Beam search yields all of its text at the end."""
    options = Options(**keywords)
    [text] = begin_texts(checkpoint, as_strings([prompt]), options)
    return pieces(checkpoint, text, options)


def pieces(checkpoint: Checkpoint, text: TextSequence, options: Options) -> Iterator[str]:
    shown = 0
    for _ in extend_texts(checkpoint, [text], options, pause_every=max(4, hardware.steps_between_checks())):
        if piece := text.text[shown:]:
            shown += len(piece)
            yield piece
    report_outcome([text], options)


def extend_all(checkpoint: Checkpoint, texts: list[TextSequence], options: Options, progress: Reporter | bool) -> None:
    for batch in batches(checkpoint.model.config, texts, options, progress):
        list(extend_texts(checkpoint, batch, options, pause_every=16 if options.stop else 1024))


def extend_texts(
    checkpoint: Checkpoint, texts: list[TextSequence], options: Options, pause_every: int
) -> Iterator[None]:
    """Extend one batch of texts until each reaches an end token, a stop text or its limit. Yield at each pause."""
    if all(text.finish for text in texts):
        return
    model, tokens_per_step = checkpoint.model, 1
    run: Callable = run_steps
    config = decoding_config(checkpoint, options, texts[0].number)
    with devices.explain_memory("Use shorter prompts or fewer --beams, or lower --max-new-tokens."):
        is_cached = check_cache(model, texts, tree=bool(options.beams))
        if options.speculative:
            (model, run), tokens_per_step = speculative.prepare(model, texts), model.config.lookahead
        rows = len(texts) * (options.beams or tokens_per_step)
        fast: Any = with_transposed_weights(model, rows) if is_cached else Uncached(model)
        if isinstance(beam := options.strategy, Beam):
            beam_search(fast, list(texts), config, beam.width, beam.length_penalty, stop_texts(texts[0]))
            yield
        else:
            yield from decode(fast, texts, config, run, pause_every * tokens_per_step)


def check_cache(model: GPT, texts: list[TextSequence], tree: bool = False) -> bool:
    # Check at most 384 new tokens, because most texts end long before a high limit.
    length = max(text.length + min(text.max_new_tokens, 384) for text in texts)
    if not (works := works_with_cache(model, length, tree)):
        log.warning("This model gives different results with a KV cache, so each step recomputes the whole window.")
    return works


def decoding_config(checkpoint: Checkpoint, options: Options, first_index: int = 0) -> DecodingConfig:
    """Convert the options for the core. Numbers get fixed dtypes, so a new value does not recompile the loop."""
    sample = options.strategy if isinstance(options.strategy, Sample) else Sample()
    return DecodingConfig(
        greedy=not isinstance(options.strategy, Sample),
        temperature=np.float32(sample.temperature),
        top_k=np.float32((sample.top_k or np.inf) if sample.temperature else 1),
        top_p=np.float32(max(sample.top_p or 1, 1e-30)),
        min_p=np.float32(sample.min_p or 0),
        repetition_penalty=None if options.repetition_penalty == 1 else np.float32(options.repetition_penalty),
        no_repeat_ngram=options.no_repeat_ngram,
        end_tokens=checkpoint.tokenizer.ends,
        vocab_size=checkpoint.tokenizer.vocab_size,
        seed=np.uint32(secrets.randbits(32) if options.seed is None else options.seed),
        first_index=np.int32(first_index),
    )
