"""The surprisal of each word: the sum of its tokens' negative log-probabilities, in bits.

A token counts toward the word that it begins in. A token that begins in whitespace counts toward the next word.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minillm.data.corpus import cut
from minillm.data.documents import Document
from minillm.data.store import TokenStore


@dataclass(frozen=True)
class WordScore:
    document: int
    position: int  # the index among the document's words
    word: str
    tokens: int  # the number of the word's tokens that were scored
    surprisal: float | None  # in bits; None for a first word that has no scored token
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # the input row's fields, except the text


OnWord = Callable[[WordScore], object] | None


def words_of(document: Document, store: TokenStore) -> Iterator[tuple[str, float]]:
    """Yield each word, and the position of the token after it.

    The last word gets all the remaining tokens, such as the end token.
    """
    tokenizer, before, tokens, last = store.tokenizer, document.prompt or "", 0, None
    for piece in cut(document):
        if piece.first and document.prompt is None and store.drops_start(tokenizer.encode_array(piece.text)):
            tokens = -1
        numbers, words = tokenizer.word_numbers(piece.text, before), piece.text.split()
        for word, end in zip(words, np.searchsorted(numbers, range(len(words)), "right").tolist(), strict=True):
            if last:
                yield last
            last = word, tokens + end
        before, tokens = piece.text, tokens + len(numbers)
    if last:
        yield last[0], math.inf


class Words:
    """Accumulates one document's word scores. Targets are added in order, and each word is reported once complete."""

    def __init__(self, words: Iterator[tuple[str, float]], number: int, fields: dict[str, Any], on_word: Callable):
        self.words, self.number, self.fields, self.on_word = enumerate(words), number, fields, on_word
        self._begin()

    def _begin(self) -> None:
        self.position, (self.word, self.end) = next(self.words, (0, ("", math.inf)))
        self.tokens, self.bits = 0, 0.0

    def _report(self) -> None:
        bits = self.bits if self.tokens or self.position else None
        self.on_word(WordScore(self.number, self.position, self.word, self.tokens, bits, self.fields))
        self._begin()

    def add(self, position: int, logprob: float) -> None:
        while position >= self.end:
            self._report()
        self.tokens += 1
        self.bits -= logprob / math.log(2)

    def finish(self) -> None:
        while self.word:
            self._report()
