"""A call's options as the compiled loop takes them: numbers as arrays, so that other values compile nothing new."""

import secrets
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from minillm.checkpoint import Checkpoint
from minillm.core.penalties import History, Lengths, Scores, no_repeat_ngram, repetition_penalty
from minillm.generation.options import Options, Sample
from minillm.system import edits

STATIC = {"static": True}  # such a field, and whether a field is None, shape the compiled code
SHORTLISTS = 256, 2048, 8192


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filters:
    temperature: ArrayLike
    top_k: np.float32
    top_p: ArrayLike
    min_p: ArrayLike
    shortlists: tuple[int, ...] = field(metadata=STATIC)

    @classmethod
    def of(cls, sample: Sample, plain: bool = False) -> "Filters":
        """Temperature 0 is greedy. A p of 1 keeps everything, even where rounding lets the sum reach 1 early."""
        k = (sample.top_k or np.inf) if sample.temperature else 1
        p = max(sample.top_p, 1e-30) if sample.top_p and sample.top_p < 1 else np.inf
        temperature, k, p, least = np.array([max(sample.temperature, 1e-30), k, p, sample.min_p or 0], np.float32)
        return cls(temperature, k, p, least, SHORTLISTS if edits.are_none(edits.SAMPLING) and not plain else ())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    filters: Filters | None  # None is greedy
    seed: ArrayLike
    numbers: ArrayLike  # of each text, among all that the call asks for
    repetition_penalty: ArrayLike | None
    no_repeat_ngram: int = field(metadata=STATIC)
    ends: tuple[int, ...] = field(metadata=STATIC)
    vocab_size: int = field(metadata=STATIC)  # the tokenizer's: a model may have padding rows beyond it

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options, numbers: list[int]) -> "Rules":
        strategy = options.strategy
        return cls(
            filters=Filters.of(strategy, checkpoint.model.config.plain) if isinstance(strategy, Sample) else None,
            seed=np.uint32(secrets.randbits(32) if options.seed is None else options.seed),
            numbers=np.array(numbers, np.int32),
            repetition_penalty=None if options.repetition_penalty == 1 else np.float32(options.repetition_penalty),
            no_repeat_ngram=options.no_repeat_ngram,
            ends=checkpoint.tokenizer.ends,
            vocab_size=checkpoint.tokenizer.vocab_size,
        )

    def is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.ends))

    def penalize(self, scores: Scores, history: History, length: Lengths) -> Scores:
        scores = scores[:, : self.vocab_size]
        if self.repetition_penalty is not None:
            scores = repetition_penalty(scores, history, length, self.repetition_penalty)
        if self.no_repeat_ngram:
            scores = no_repeat_ngram(scores, history, length, self.no_repeat_ngram, self.ends[0])
        return scores

    def random_keys(self, length: Lengths) -> Array:
        """A draw depends on the seed, the text's number and the position alone, so it is the same in any batch."""

        def key(number: ArrayLike, position: Array) -> Array:
            return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), number), position)

        return jax.vmap(key)(self.numbers, length)
