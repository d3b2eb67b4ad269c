"""Showing how a text is split into tokens."""

from dataclasses import dataclass

from minillm.errors import as_strings, require
from minillm.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Tokenization:
    tokens: list[int]
    pieces: list[str]
    characters_per_token: float | None  # None for an empty text
    words_per_token: float | None


def tokenize(text: str, tokenizer: Tokenizer) -> Tokenization:
    require(isinstance(tokenizer, Tokenizer), "Pass a Tokenizer: checkpoint.tokenizer or load_tokenizer(name).")
    tokens = tokenizer.encode(*as_strings([text]))
    characters, words = (size / len(tokens) if tokens else None for size in (len(text), len(text.split())))
    return Tokenization(tokens, list(map(tokenizer.piece, tokens)), characters, words)
