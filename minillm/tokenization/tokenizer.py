"""Byte-pair encoding (BPE), which converts text to token ids and back. It is trained here, and run by tiktoken."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import regex
import tiktoken

from minillm.errors import require
from minillm.system.hub import fetch

END_OF_TEXT = "<|endoftext|>"
TRAITS = "samples", "unspaced", "separator", "examples"
BYTES = [bytes([byte]) for byte in range(256)]
# GPT-2 first splits text into words, numbers, punctuation and whitespace. No token crosses these boundaries.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# The same pattern for scripts such as Devanagari, whose vowels are combining marks. It needs the `tokenizers` library.
WORDS_WITH_MARKS = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
# A long run of whitespace before a word overflows tiktoken's stack. WORDS splits before the run's last character
# anyway, so splitting there in advance does not change the tokens.
_SPACE = r"[^\S\x1c-\x1f]"
_LONG_SPACE = re.compile(rf"(?<!{_SPACE}){_SPACE}{{10000,}}+(?!\Z|{re.escape(END_OF_TEXT)})")

# GPT-2's files write each byte as one visible character. A visible byte stands for itself, and the other bytes are
# mapped to letters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
_UNSPELLING = {letter: byte for byte, letter in _SPELLING.items()}


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_SPELLING)


def unspell(spelling: str) -> bytes:
    return spelling.translate(_UNSPELLING).encode("latin-1")


def word_ends(text: str, size: Callable[[str], int] = len) -> np.ndarray:
    return np.cumsum([size(word) for word in re.findall(r"\s*+\S+", text.rstrip())])


class Tokenizer:
    """A byte-level BPE tokenizer.

    `pieces[id]` holds a token's bytes. Merges with lower ids are applied first. One piece is the end-of-text token.
    """

    # These come from a pretrained model's configuration. They do not affect how text is tokenized.
    roles: Mapping[str, str] = {}  # such as {"pad_token": "<pad>"}
    chat_template: str | None = None
    unknown: int | None = None  # the unknown token; None if the vocabulary has all 256 bytes and can encode any text
    # These describe a model's training data. TRAITS lists them.
    samples = False  # trained from scratch on rows or lines, so prompts get a start token and end tokens are scored
    unspaced = ""  # the characters that were never followed by a space
    separator = False  # the end-of-text token is appended to each prompt, to mark where the answer begins
    examples = False  # last trained on rows, lines or prompts, so generation runs until the end token

    def __init__(self, pieces: Iterable[bytes]):
        self.pieces = tuple(pieces)
        ranks = {piece: token for token, piece in enumerate(self.pieces)}
        needed = [END_OF_TEXT.encode(), *BYTES]
        require(all(piece in ranks for piece in needed), f"A vocabulary must have all 256 bytes and {END_OF_TEXT}.")
        self.end_of_text = ranks.pop(END_OF_TEXT.encode())
        # Pretrained models may have other values for these four attributes.
        self.start = self.end_of_text  # the BOS token, which precedes each document
        self.ends: tuple[int, ...] = (self.end_of_text,)  # the EOS tokens; any of them ends a text
        self.adds_start = False  # whether the start token is added to every text
        self.markers = {END_OF_TEXT: self.end_of_text}  # special tokens, which do not count as text
        self._encoding = tiktoken.Encoding(
            "minillm", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={END_OF_TEXT: self.end_of_text}
        )

    @classmethod
    def from_merged(cls, merged: Iterable[bytes] = ()) -> "Tokenizer":
        """Create a tokenizer from the 256 bytes, `merged` and end-of-text. The default is the bytes tokenizer."""
        return cls([*BYTES, *merged, END_OF_TEXT.encode()])

    @classmethod
    def from_vocabulary(cls, vocabulary: Mapping[str, int]) -> "Tokenizer":
        """Create a tokenizer from a mapping in the format of GPT-2's vocab.json."""
        require(sorted(vocabulary.values()) == list(range(len(vocabulary))), "A vocabulary's ids must have no gaps.")
        spellings = sorted(vocabulary, key=vocabulary.__getitem__)
        return cls(map(unspell, spellings))

    @classmethod
    def gpt2(cls) -> "Tokenizer":
        path = fetch("openai-community/gpt2", "vocab.json")
        assert path is not None
        return cls.from_vocabulary(json.loads(path.read_bytes()))

    @classmethod
    def named(cls, name: str) -> "Tokenizer | None":
        return cls.from_merged() if name == "bytes" else cls.gpt2() if name == "gpt2" else None

    @property
    def starts_prompts(self) -> bool:
        """Whether every prompt gets the start token. If false, only an empty prompt gets it."""
        return self.adds_start or self.samples

    @property
    def traits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TRAITS}

    @property
    def vocabulary(self) -> dict[str, int]:
        return {spell(piece): token for token, piece in enumerate(self.pieces)}

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def pad(self) -> int | None:
        """The id of the pad token, if any. minillm does not need one, but other programs do."""
        return self.vocabulary[self.roles["pad_token"]] if "pad_token" in self.roles else None

    @property
    def prefix(self) -> str:
        """The space that some tokenizers put before a text."""
        return self.decode(self.encode("a")).removesuffix("a")

    @property
    def identity(self) -> object:
        """A value that is equal for tokenizers that tokenize every text in the same way."""
        return self.pieces

    def encode_array(self, text: str, before: str = "") -> np.ndarray:
        """Return the token ids of `text` as an array. `before` is the text that precedes it, if any."""
        cuts = [0, *(run.end() - 1 for run in _LONG_SPACE.finditer(text)), len(text)]
        parts = (text[begin:end] for begin, end in pairwise(cuts))
        return np.concatenate([self._encoding.encode_to_numpy(part, allowed_special="all") for part in parts])

    def word_numbers(self, text: str, before: str = "") -> np.ndarray:
        """Return, for each token from `encode_array`, the number of words that end before the token begins."""
        sizes = np.array([len(self.pieces[token]) for token in self.encode_array(text, before)], int)
        return np.searchsorted(word_ends(text, lambda part: len(part.encode())), sizes.cumsum() - sizes, "right")

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_prompt(self, text: str) -> list[int]:
        tokens = self.encode(text)
        if not self.has_start(tokens) and (self.starts_prompts or not tokens):
            tokens = [self.start, *tokens]
        return tokens + [self.end_of_text] * self.separator

    def has_start(self, tokens: Any) -> bool:
        """Return whether `tokens` begins with the start token, in which case no other start token is added."""
        return len(tokens) > 0 and tokens[0] == self.start

    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], np.ndarray]:
        """Tokenize a prompt and its completion, and append an end token to the completion.

        The two are tokenized separately, so that the prompt has the same tokens as it will have in `generate`.
        """
        return self.encode_prompt(prompt), self.ended(self.encode_array(self.strip_after_end(completion), prompt))

    def strip_after_end(self, text: str) -> str:
        """Remove any whitespace after a final end token, such as the line break that a template writes."""
        return text.rstrip() if text.rstrip().endswith(tuple(map(self.piece, self.ends))) else text

    def ended(self, tokens: np.ndarray) -> np.ndarray:
        return tokens if len(tokens) and tokens[-1] in self.ends else np.append(tokens, [self.end_of_text])

    def measure(self, text: str) -> tuple[int, int]:
        """Return the number of bytes and words in a text. A special token counts as no bytes, and separates words."""
        parts = re.split("|".join(map(re.escape, self.markers)), text)
        return sum(len(part.encode()) for part in parts), sum(len(part.split()) for part in parts)

    def decode(self, tokens: Any) -> str:
        """Convert a sequence of token ids, or a single id, to text. Incomplete UTF-8 characters become U+FFFD."""
        ids = np.atleast_1d(list(tokens) if isinstance(tokens, Iterator) else tokens)
        valid = ids.size == ids.shape[-1] and ((ids >= 0) & (ids < self.vocab_size)).all()
        require(valid, f"decode takes one text's ids, from 0 to {self.vocab_size - 1}, such as logits[0].argmax(-1).")
        return b"".join(self.pieces[token] for token in ids.flat).decode(errors="replace")

    def piece(self, token: int) -> str:
        r"""Return one token as text, for display. An incomplete character is shown as bytes, such as \xe2\x80."""
        return self.pieces[token].decode(errors="backslashreplace")


Pair = tuple[bytes, bytes]
LONGEST_WORD = 256  # in bytes; longer words are truncated, because the rest adds little and slows down each merge


def has_marks(texts: list[str]) -> bool:
    """Return whether at least one in 1,000 characters is a combining mark on a letter.

    An occasional mark in English text is not a reason to use a different kind of tokenizer.
    """
    marks = sum(len(regex.findall(r"\p{L}\p{M}", text)) for text in texts if not text.isascii())
    return 1000 * marks >= sum(map(len, texts))


def train_bpe(texts: Iterable[str], size: int, pattern: str = WORDS) -> Tokenizer:
    """Train a BPE tokenizer with `size` tokens, or fewer if the texts run out of pairs to merge."""
    found = Counter(chain.from_iterable(regex.findall(pattern, x) for text in texts for x in text.split(END_OF_TEXT)))
    words, frequencies = (
        [[BYTES[byte] for byte in word.encode()[:LONGEST_WORD]] for word in found],
        list(found.values()),
    )
    counts: defaultdict[Pair, int] = defaultdict(int)
    # The words that contain each pair, so that a merge visits only the words that it changes.
    words_with: defaultdict[Pair, set[int]] = defaultdict(set)
    for word, parts in enumerate(words):
        for pair in pairwise(parts):
            counts[pair] += frequencies[word]
            words_with[pair].add(word)
    queue = sorted((-count, pair) for pair, count in counts.items())
    merged: list[bytes] = []
    while queue and len(merged) < size - 257:
        negative_count, best = heapq.heappop(queue)
        if counts[best] != -negative_count:  # the count has decreased since the pair was queued
            if counts[best]:
                heapq.heappush(queue, (-counts[best], best))
            continue
        merged.append(token := b"".join(best))
        created = set()
        for word in words_with.pop(best):
            for pair in pairwise(words[word]):
                counts[pair] -= frequencies[word]
            words[word] = merge(words[word], best)
            for pair in pairwise(words[word]):
                counts[pair] += frequencies[word]
                if token in pair:
                    words_with[pair].add(word)
                    created.add(pair)
        for pair in created:
            heapq.heappush(queue, (-counts[pair], pair))
    return Tokenizer.from_merged(merged)


def merge(parts: list[bytes], pair: Pair) -> list[bytes]:
    result: list[bytes] = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result


def recover_merges(tokenizer: Tokenizer) -> list[Pair]:
    """Return the pair of tokens that was merged to form each token, as the Hugging Face format requires.

    Each pair is found by replaying the earlier merges on the token's bytes.
    """
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    merges = []
    for piece in tokenizer.pieces:
        if len(piece) > 1 and piece != END_OF_TEXT.encode():
            parts = [BYTES[byte] for byte in piece]
            while len(parts) > 2:
                parts = merge(parts, min(pairwise(parts), key=lambda pair: ranks.get(b"".join(pair), len(ranks))))
            merges.append((parts[0], parts[-1]))
    return merges
