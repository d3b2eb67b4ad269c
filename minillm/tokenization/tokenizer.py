"""Text to ids and back by byte-pair encoding (BPE), which is learned here and run by tiktoken."""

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
# GPT-2 first cuts text into words, numbers, punctuation and white space. No token crosses these cuts.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# The same for scripts such as Hindi's, whose vowels are marks on a letter. The `tokenizers` library runs this one.
WORDS_WITH_MARKS = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
# A long run of white space before a word overflows tiktoken's stack. WORDS cuts before the run's last character
# anyway, so cutting there beforehand changes no token.
_SPACE = r"[^\S\x1c-\x1f]"
_LONG_SPACE = re.compile(rf"(?<!{_SPACE}){_SPACE}{{10000,}}+(?!\Z|{re.escape(END_OF_TEXT)})")

# GPT-2's files spell each byte as one visible character: itself if it is one, else a letter from U+0100 on.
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
    """`pieces[id]` holds a token's bytes. Lower ids merge first, and one piece is the end-of-text marker."""

    # Another model's settings bring these. They change no text's tokens.
    roles: Mapping[str, str] = {}  # such as {"pad_token": "<pad>"}
    chat_template: str | None = None
    unknown: int | None = None  # the token for what it cannot spell; with all 256 bytes, there is no such thing
    # These describe a model's training data. TRAITS lists them.
    samples = False  # it was trained from scratch on rows or lines, so prompts get a start token and ends are scored
    unspaced = ""  # the characters that were never followed by a space
    separator = False  # the end-of-text token is appended to each prompt, to mark where the answer begins
    examples = False  # it was last trained on rows, lines or prompts, so generation runs until the end token

    def __init__(self, pieces: Iterable[bytes]):
        self.pieces = tuple(pieces)
        ranks = {piece: token for token, piece in enumerate(self.pieces)}
        needed = [END_OF_TEXT.encode(), *BYTES]
        require(all(piece in ranks for piece in needed), f"A vocabulary must hold all 256 bytes and {END_OF_TEXT}.")
        self.end_of_text = ranks.pop(END_OF_TEXT.encode())
        # Other people's models may differ in these four.
        self.start = self.end_of_text  # stands before each document
        self.ends: tuple[int, ...] = (self.end_of_text,)  # any of these ends a text
        self.adds_start = False  # to every text
        self.markers = {END_OF_TEXT: self.end_of_text}  # tokens that are no text of their own
        self._encoding = tiktoken.Encoding(
            "minillm", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={END_OF_TEXT: self.end_of_text}
        )

    @classmethod
    def from_merged(cls, merged: Iterable[bytes] = ()) -> "Tokenizer":
        """The 256 bytes, then `merged`, then end-of-text. With nothing merged, this is the bytes tokenizer."""
        return cls([*BYTES, *merged, END_OF_TEXT.encode()])

    @classmethod
    def from_vocabulary(cls, vocabulary: Mapping[str, int]) -> "Tokenizer":
        """From a map in the form of GPT-2's vocab.json."""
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
        """Whether every prompt gets the start token, or only an empty one."""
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
        """Only other programs pad with a token."""
        return self.vocabulary[self.roles["pad_token"]] if "pad_token" in self.roles else None

    @property
    def prefix(self) -> str:
        """The space that some tokenizers put before a text."""
        return self.decode(self.encode("a")).removesuffix("a")

    @property
    def identity(self) -> object:
        """Equal for tokenizers that cut every text alike."""
        return self.pieces

    def encode_array(self, text: str, before: str = "") -> np.ndarray:
        """`before` is the text that this one carries on, if any."""
        cuts = [0, *(run.end() - 1 for run in _LONG_SPACE.finditer(text)), len(text)]
        parts = (text[begin:end] for begin, end in pairwise(cuts))
        return np.concatenate([self._encoding.encode_to_numpy(part, allowed_special="all") for part in parts])

    def word_numbers(self, text: str, before: str = "") -> np.ndarray:
        """For each of `encode_array`'s tokens, how many of the text's words end before it begins."""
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
        """Whether a text begins with the start token. That token then replaces the one that would be added."""
        return len(tokens) > 0 and tokens[0] == self.start

    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], np.ndarray]:
        """Apart, so that the prompt has the tokens that `generate` will give it. The completion gets its end."""
        return self.encode_prompt(prompt), self.ended(self.encode_array(self.up_to_its_end(completion), prompt))

    def up_to_its_end(self, text: str) -> str:
        """Nothing follows an end, not even the line break that a template writes."""
        return text.rstrip() if text.rstrip().endswith(tuple(map(self.piece, self.ends))) else text

    def ended(self, tokens: np.ndarray) -> np.ndarray:
        return tokens if len(tokens) and tokens[-1] in self.ends else np.append(tokens, self.end_of_text)

    def measure(self, text: str) -> tuple[int, int]:
        """The bytes and words of a text. A marker is no bytes, and parts words."""
        parts = re.split("|".join(map(re.escape, self.markers)), text)
        return sum(len(part.encode()) for part in parts), sum(len(part.split()) for part in parts)

    def decode(self, tokens: Any) -> str:
        """Ids, in an array or not, or a single one. Bytes that form no whole character become U+FFFD."""
        ids = np.atleast_1d(list(tokens) if isinstance(tokens, Iterator) else tokens)
        valid = ids.size == ids.shape[-1] and ((ids >= 0) & (ids < self.vocab_size)).all()
        require(valid, f"decode takes one text's ids, from 0 to {self.vocab_size - 1}, such as logits[0].argmax(-1).")
        return b"".join(self.pieces[token] for token in ids.flat).decode(errors="replace")

    def piece(self, token: int) -> str:
        r"""One token for display. Part of a character shows as its bytes, such as \xe2\x80."""
        return self.pieces[token].decode(errors="backslashreplace")


Pair = tuple[bytes, bytes]
LONGEST_WORD = 256  # bytes; the rest of a longer run teaches nothing and would make each merge slow


def has_marks(texts: list[str]) -> bool:
    """One in a thousand characters, or more. A stray one in English is not worth another kind of tokenizer."""
    marks = sum(len(regex.findall(r"\p{L}\p{M}", text)) for text in texts if not text.isascii())
    return 1000 * marks >= sum(map(len, texts))


def train_bpe(texts: Iterable[str], size: int, pattern: str = WORDS) -> Tokenizer:
    """A tokenizer of `size` tokens, or fewer if the texts run out of pairs."""
    found = Counter(chain.from_iterable(regex.findall(pattern, x) for text in texts for x in text.split(END_OF_TEXT)))
    words, frequencies = (
        [[BYTES[byte] for byte in word.encode()[:LONGEST_WORD]] for word in found],
        list(found.values()),
    )
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, set[int]] = defaultdict(set)  # so that a merge visits only the words it changes
    for word, parts in enumerate(words):
        for pair in pairwise(parts):
            counts[pair] += frequencies[word]
            holders[pair].add(word)
    queue = sorted((-count, pair) for pair, count in counts.items())
    merged: list[bytes] = []
    while queue and len(merged) < size - 257:
        negative_count, best = heapq.heappop(queue)
        if counts[best] != -negative_count:  # it fell since it was queued
            if counts[best]:
                heapq.heappush(queue, (-counts[best], best))
            continue
        merged.append(token := b"".join(best))
        created = set()
        for word in holders.pop(best):
            for pair in pairwise(words[word]):
                counts[pair] -= frequencies[word]
            words[word] = merge(words[word], best)
            for pair in pairwise(words[word]):
                counts[pair] += frequencies[word]
                if token in pair:
                    holders[pair].add(word)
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
    """The pair that formed each token, which Hugging Face's format lists: replay the earlier merges on its bytes."""
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    merges = []
    for piece in tokenizer.pieces:
        if len(piece) > 1 and piece != END_OF_TEXT.encode():
            parts = [BYTES[byte] for byte in piece]
            while len(parts) > 2:
                parts = merge(parts, min(pairwise(parts), key=lambda pair: ranks.get(b"".join(pair), len(ranks))))
            merges.append((parts[0], parts[-1]))
    return merges
