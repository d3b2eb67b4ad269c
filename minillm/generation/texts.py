"""The part of decoding that runs on the host: tokenizing prompts, batching, detokenizing and finding stop texts."""

import codecs
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.core import decode
from minillm.errors import check_range, require
from minillm.generation.options import Options, Sample
from minillm.model import ModelConfig
from minillm.system import hardware
from minillm.system.progress import Progress, Reporter, log, reporting
from minillm.tokenization.tokenizer import Tokenizer

MAX_TEXTS = 2**20  # the maximum number of texts in one call
MAX_BATCH_SIZE = 512  # the maximum batch size, counting each beam


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # the generated text, without the prompt or the stop text
    tokens: list[int]  # the generated tokens, without the end token
    logprob: float  # the total for `tokens` and any end token, before penalties and filters
    finish: str  # why generation ended: "end" (an end token), "stop" (a stop text) or "length"
    tokens_per_pass: float | None = None  # tokens per forward pass, in speculative decoding


class TextSequence(decode.Sequence):
    """A sequence that also decodes its tokens as they arrive, and ends at a stop text."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, ids: list[int], stops: Sequence[str], max_new_tokens: int):
        super().__init__(ids, max_new_tokens)
        if tokenizer.examples:  # such a model usually ends long before the limit, so start with a small cache
            self.capacity = min(max_new_tokens, 128)
        self.tokenizer, self.prompt_text, self.stops = tokenizer, prompt, [stop.encode() for stop in stops]
        self.number = 0  # its index among the texts of one call
        # The forward passes of speculative decoding, and the tokens that they generated, even after a stop text.
        self.passes = self.tokens_of_passes = 0
        self.text = ""  # the part of the output that no later token can change
        self._held = b""  # bytes that may turn out to be the start of a stop text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def append(self, token: int, logprob: float, is_end: bool) -> None:
        """Append a token, and update `text`. This uses bytes, since a stop text or a character can span tokens."""
        super().append(token, logprob, is_end)
        self.capacity = min(self.max_new_tokens, max(self.capacity, 2 * len(self.tokens)))
        if not is_end:
            self._held += self.tokenizer.pieces[token]
            if found := [self._held.index(stop) for stop in self.stops if stop in self._held]:
                self.finish, self._held = "stop", self._held[: min(found)]
        safe = 0
        while safe < len(self._held) and (self.finish or not any(s.startswith(self._held[safe:]) for s in self.stops)):
            safe += 1
        self.text += self._decoder.decode(self._held[:safe], final=bool(self.finish))
        self._held = self._held[safe:]

    def completion(self) -> Completion:
        rate = self.tokens_of_passes / self.passes if self.passes else None
        return Completion(self.prompt_text, self.text, self.tokens, self.logprob, str(self.finish), rate)


def begin_texts(
    checkpoint: Checkpoint, prompts: Sequence[str], options: Options, samples: int = 1
) -> list[TextSequence]:
    """Tokenize the prompts, and return one `TextSequence` for each sample of each prompt."""
    require_checkpoint(checkpoint)
    check_range("samples", samples, 1, MAX_TEXTS)
    require(len(prompts) * samples <= MAX_TEXTS, f"A call generates at most {MAX_TEXTS:,} texts. Lower --samples.")
    draws = isinstance(options.strategy, Sample) and options.strategy.temperature
    require(draws or samples == 1, "Greedy decoding and beam search give one text. Remove --samples, or use sampling.")
    tokenizer = checkpoint.tokenizer
    encoded = [(prompt, tokenizer.encode_prompt(prompt)) for prompt in prompts]
    spaced = any(tokenizer.pieces[ids[-1]] == b" " for _, ids in encoded)
    if spaced and any(piece.startswith(b" ") and piece.strip() for piece in tokenizer.pieces):
        log.info(
            "A prompt ends in a space. Remove it for better results: this model's tokens include the leading space."
        )
    return from_tokens(checkpoint, [each for each in encoded for _ in range(samples)], options)


def from_tokens(checkpoint: Checkpoint, prompts: list[tuple[str, list[int]]], options: Options) -> list[TextSequence]:
    """Return one `TextSequence` for each (prompt, token ids) tuple, with its limit on new tokens."""
    config, texts = checkpoint.model.config, []
    require(
        config.lookahead > 1 or not options.speculative,
        "--speculative needs look-ahead heads. Add them with: minillm train --init MODEL --drafts-only --data TEXT",
    )
    for number, (prompt, ids) in enumerate(prompts):
        limit, room = options.max_new_tokens, config.context + 1 - len(ids)  # the last token is never fed to the model
        if limit is None and checkpoint.tokenizer.examples and room > 0:
            limit = room
        elif limit is None:
            limit = min(100, max(1, room - 1)) if options.beams else 100
        require(
            not options.beams or limit <= room,
            f"Beam search cannot slide past the context of {config.context} tokens, and a prompt has {len(ids)}. "
            "Shorten the prompt, lower --max-new-tokens, or remove --beams.",
        )
        texts.append(TextSequence(checkpoint.tokenizer, prompt, ids, options.stop, limit))
        texts[-1].number = number
    if (longest := max((text.length for text in texts), default=0)) > config.context:
        log.info(f"A prompt has {longest} tokens and the context is {config.context}: the model sees only its end.")
    return texts


def batches(
    config: ModelConfig, texts: list[TextSequence], options: Options, progress: Reporter | bool
) -> Iterator[list[TextSequence]]:
    """Split the texts into as few batches as memory allows. All are padded to one size, to compile only once."""
    if not texts:
        return
    length = min(config.context, 2 * max(text.length + text.max_new_tokens for text in texts))
    floats_per_row = length * (4 * config.layers * config.width + 4 * config.mlp_dim) + 8 * config.vocab_size
    rows = min(MAX_BATCH_SIZE, hardware.memory_per_device() // 4 // (4 * floats_per_row)) // (options.beams or 1)
    size = math.ceil(len(texts) / math.ceil(len(texts) / max(1, rows)))
    padding = TextSequence(texts[0].tokenizer, "", texts[0].prompt, (), max_new_tokens=0)
    with reporting(progress if len(texts) > size else False) as report:
        for begin in range(0, len(texts), size):
            report(Progress("Generating", begin, len(texts)))
            yield (texts[begin : begin + size] + [padding] * size)[:size]
        report(Progress("Generating", len(texts), len(texts)))


def report_outcome(texts: list[TextSequence], options: Options) -> None:
    if cut := sum(text.finish == "length" and text.tokenizer.examples for text in texts):
        where = "the end of the context" if options.max_new_tokens is None else "the length limit"
        remedy = "For longer outputs, generate with a higher --max-new-tokens."
        log.warning(f"{cut:,} of {len(texts):,} outputs were truncated at {where}. {remedy}")
    if rates := list(filter(None, (text.completion().tokens_per_pass for text in texts))):
        log.info(f"Speculative decoding generated {np.mean(rates):.2f} tokens per forward pass.")
