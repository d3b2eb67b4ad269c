"""The host's side of decoding: it pads prompts, runs the loop in stretches, and slides the window between them."""

import codecs
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from minillm.decoding.beam import beam_search
from minillm.decoding.filters import Filters
from minillm.decoding.loop import DecodeState, Rules, one_token_step, prefill, run
from minillm.decoding.speculative import speculative_step
from minillm.decoding.strategies import Beam, Sample, Strategy
from minillm.errors import NotFinite, check_range, require
from minillm.model.rearranged import transposed, with_quick_heads, works_from_a_cache
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.text.tokenizer import Tokenizer


class Transcript:
    """Works on bytes, since a stop text or a character may begin or end inside a token."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], limit: int):
        self.tokenizer, self.stops, self.limit = tokenizer, [stop.encode() for stop in stops], limit
        self.tokens: list[int] = []
        self.logprob = 0.0
        self.finish = None if limit else "length"
        self.text = ""  # what no later token can change
        self._held = b""  # may yet turn out to begin a stop text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, logprob: float) -> None:
        if self.finish:
            return
        if token in self.tokenizer.ends:
            self.finish = "end"
        else:
            self.tokens.append(token)
            self.logprob += logprob
            self._held += self.tokenizer.pieces[token]
            if found := [self._held.index(stop) for stop in self.stops if stop in self._held]:
                self.finish, self._held = "stop", self._held[: min(found)]
            elif len(self.tokens) == self.limit:
                self.finish = "length"
        safe = 0
        while safe < len(self._held) and (self.finish or not any(s.startswith(self._held[safe:]) for s in self.stops)):
            safe += 1
        self.text += self._decoder.decode(self._held[:safe], final=bool(self.finish))
        self._held = self._held[safe:]


MAX_NEW_TOKENS = 2**20
MAX_ROWS = 2**14  # prompts times beams


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # only what is new, and nothing of a stop text
    tokens: list[int]  # without a closing end-of-text
    logprob: float  # of `tokens`, under the unfiltered model
    finish: str  # "end", "stop" or "length"
    tokens_per_pass: float | None = None  # when speculating


@dataclass(frozen=True)
class Options:
    """The keywords of `generate` and `stream`."""

    strategy: Strategy = Sample()
    max_new_tokens: int | None = None  # 100, or for beams as many of those as fit the context
    seed: int | None = None  # None draws a new one
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()
    speculative: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        require(isinstance(self.strategy, Strategy), "strategy must be Greedy(), Sample(...) or Beam(...).")
        check_range("max_new_tokens", self.max_new_tokens, 0, MAX_NEW_TOKENS)
        check_range("seed", self.seed, 0, 2**32 - 1)
        check_range("no_repeat_ngram", self.no_repeat_ngram, 0, 256)
        check_range("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        require(all(self.stop), "--stop needs a text that is not empty.")
        for stop in self.stop:
            if "\\n" in stop:
                log.info(f"--stop {stop} holds a backslash and an n. For a line break, type $'\\n' in bash or zsh.")
        beam = isinstance(self.strategy, Beam)
        require(not (self.speculative and beam), "--speculative does not work with beam search (--beams). Drop one.")


def encode_prompts(checkpoint: Checkpoint, prompts: list[str]) -> list[list[int]]:
    require_checkpoint(checkpoint)
    tokenizer = checkpoint.tokenizer
    encoded = list(map(tokenizer.encode_prompt, prompts))
    spaced = any(tokenizer.pieces[ids[-1]] == b" " for ids in encoded)
    if spaced and any(piece.startswith(b" ") and piece.strip() for piece in tokenizer.pieces):
        log.info("A prompt ends in a space. This model's words begin with their own, so it goes on better without.")
    return encoded


def window_start(length: np.ndarray, context: int) -> np.ndarray:
    """The first token that the model sees when it extends `length` tokens.

    Each slide reads the window anew, so it moves a quarter of the context at a time. It depends on the length alone,
    so a row's result does not depend on its batch.
    """
    hop = max(1, context // 4)
    return -(-np.maximum(0, length - context) // hop) * hop


class Decoder:
    def __init__(self, checkpoint: Checkpoint, encoded: list[list[int]], options: Options):
        self.model, self.options = checkpoint.model, options
        tokenizer, config, strategy = checkpoint.tokenizer, checkpoint.model.config, options.strategy
        self.length = self.prompt_length = np.array([len(ids) for ids in encoded], np.int32)
        longest = int(self.length.max())
        self.limit = np.full_like(self.length, 100 if options.max_new_tokens is None else options.max_new_tokens)
        self.room = devices.padded(self.limit[0], 32)
        if isinstance(strategy, Beam) and options.max_new_tokens is None:
            self.limit = np.clip(config.context - self.length, 1, self.limit)
        self._check(longest)
        self.rows = [Transcript(tokenizer, options.stop, limit) for limit in self.limit.tolist()]
        self.rules = Rules(
            filters=Filters.of(strategy) if isinstance(strategy, Sample) else None,
            seed=np.uint32(secrets.randbits(32) if options.seed is None else options.seed),
            repetition_penalty=None if options.repetition_penalty == 1 else np.float32(options.repetition_penalty),
            no_repeat_ngram=options.no_repeat_ngram,
            ends=tokenizer.ends,
            vocab_size=tokenizer.vocab_size,
        )
        self.tokens = np.zeros((len(encoded), devices.padded(longest, 32) + self.room), np.int32)
        for row, ids in zip(self.tokens, encoded, strict=True):
            row[: len(ids)] = ids
        zeros = np.zeros_like(self.length)
        fields = dict(
            tokens=self.tokens,
            logprobs=np.zeros(self.tokens.shape, np.float32),
            length=self.length,
            ended=zeros.astype(bool),
            passes=zeros,
            drafts=np.zeros((len(encoded), config.lookahead - 1 if options.speculative else 0), np.int32),
            start=zeros,
        )
        copies = jax.device_put(jax.tree.map(np.copy, fields))  # the loop writes in place
        self.state = DecodeState(**copies, caches=[])
        self.cached = works_from_a_cache(self.model, self.tokens.shape[1], tree=isinstance(strategy, Beam))
        if not self.cached:
            log.warning("This model gives other results from a KV cache, so each step reads the whole window.")
        width = strategy.width if isinstance(strategy, Beam) else 1 + self.state.drafts.shape[1]
        model = with_quick_heads(self.model) if options.speculative else self.model
        self.stepping_model = transposed(model, len(encoded) * width) if self.cached else model

    def _check(self, longest: int) -> None:
        config, options = self.model.config, self.options
        rows = len(self.length) * (options.strategy.width if isinstance(options.strategy, Beam) else 1)
        require(rows <= MAX_ROWS, f"Prompts times beams may be at most {MAX_ROWS:,}, not {rows:,}. Split the batch.")
        require(
            config.lookahead > 1 or not options.speculative,
            "--speculative needs look-ahead heads. Add some with: minillm train --init MODEL --drafts-only --data TEXT",
        )
        require(
            not isinstance(options.strategy, Beam) or (self.length + self.limit).max() <= config.context,
            f"Beam search cannot slide past the context of {config.context} tokens, and a prompt takes {longest}. "
            "Shorten the prompt or --max-new-tokens, or drop --beams.",
        )
        if longest > config.context:
            log.info(f"A prompt has {longest} tokens and the context is {config.context}: the model sees only its end.")

    def completions(self, prompts: list[str]) -> list[Completion]:
        while not all(row.finish for row in self.rows):
            self.advance(16 if self.options.stop else 1024)  # only the host sees stop texts, and Ctrl-C
        rates = self.tokens_per_pass()
        return [
            Completion(prompt, row.text, row.tokens, row.logprob, str(row.finish), rate)
            for prompt, row, rate in zip(prompts, self.rows, rates, strict=True)
        ]

    def tokens_per_pass(self) -> list:
        """Of each row, if speculating. It also says so."""
        if not self.options.speculative:
            return [None] * len(self.rows)
        rates = (self.length - self.prompt_length) / np.maximum(1, self.state.passes)
        log.info(f"Speculation made {rates.mean():.2f} tokens a pass.")
        return rates.tolist()

    def pieces(self) -> Iterator[str]:
        """The first row's text, as it comes."""
        row = self.rows[0]
        while not row.finish:
            shown = len(row.text)
            self.advance(max(4, hardware.steps_between_checks()))
            if piece := row.text[shown:]:
                yield piece

    def advance(self, stretch: int) -> None:
        """Decode for about `stretch` passes of the model."""
        with devices.explain_memory("Use fewer or shorter prompts or fewer --beams, or lower --max-new-tokens."):
            self.state = self._run(stretch)
            before, state = self.length, self.state
            self.tokens, logprobs, self.length = map(np.array, (state.tokens, state.logprobs, state.length))
        for row, tokens, scores, begin, end in zip(self.rows, self.tokens, logprobs, before, self.length, strict=True):
            if np.isnan(scores[begin:end]).any():
                raise NotFinite
            for token, logprob in zip(tokens[begin:end].tolist(), scores[begin:end].tolist(), strict=True):
                row.add(token, logprob)

    def filled(self) -> DecodeState:
        """The state, with the window where it belongs and the caches holding it."""
        state, context = self.state, self.model.config.context
        going, before = np.array([not row.finish for row in self.rows]), np.array(state.start)
        start = np.where(going, window_start(self.length, context), before).astype(np.int32)
        if self.cached and (not state.caches or (start != before).any()):
            window = start[:, None] + np.arange(min(context, devices.padded((self.length - start).max(), 32)))
            tokens = np.take_along_axis(self.tokens, np.minimum(window, self.tokens.shape[1] - 1), axis=1)
            model = transposed(self.model, tokens.size)
            state = state._replace(caches=prefill(model, tokens, min(context, self.tokens.shape[1])))
        return state._replace(start=jax.device_put(start))

    def _run(self, stretch: int) -> DecodeState:
        state, options, context = self.filled(), self.options, self.model.config.context
        going, start = np.array([not row.finish for row in self.rows]), np.array(state.start)
        if isinstance(beam := options.strategy, Beam):
            penalty = np.float32(beam.length_penalty)
            return beam_search(self.stepping_model, self.rules, state, beam.width, self.room, penalty, self.limit)
        stretch *= 1 + state.drafts.shape[1]  # in tokens; a short one would cut the drafts off
        until = np.min([self.length + stretch, self.prompt_length + self.limit, start + context + 1], axis=0)
        step = speculative_step if options.speculative else one_token_step
        return run(step, self.stepping_model, self.rules, state, until * going)
