"""A tokenizer that is defined by a Hugging Face tokenizer.json, and run by the `tokenizers` library."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from minillm.errors import UsageError, require
from minillm.tokenization.tokenizer import END_OF_TEXT, Tokenizer, recover_merges, spell, unspell, word_ends

Definition = dict[str, Any]  # the content of a tokenizer.json
SPECIAL_TOKEN = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
_NO_PREFIX = {"add_prefix_space": False, "prepend_scheme": "never", "prepend": ""}


def splitters(definition: Definition) -> list[dict[str, Any]]:
    """Return the pre-tokenizer steps, which split text into words."""
    splitter = definition.get("pre_tokenizer") or {}
    return splitter.get("pretokenizers", [splitter])


def _without_prefix(step: Any) -> Any:
    """Return a copy of a normalizer or pre-tokenizer definition that adds no prefix space."""
    if isinstance(step, dict):
        return {name: _NO_PREFIX.get(name, _without_prefix(value)) for name, value in step.items()}
    return list(map(_without_prefix, step)) if isinstance(step, list) else step


def _library(definition: Definition) -> tokenizers.Tokenizer:
    model = definition["model"]
    # BPE silently drops characters that it cannot encode. Naming an unknown token that is not in the vocabulary makes
    # it raise an error instead.
    if "merges" in model:
        model = model | {"dropout": None, "unk_token": model.get("unk_token") or "no such token"}
    return tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model}))


class ForeignTokenizer(Tokenizer):
    def __init__(self, definition: Definition, start: int, ends: Sequence[int], starts_prompts: bool):
        self.definition = definition | {"truncation": None, "padding": None}
        self.start, self.ends, self.end_of_text, self.adds_start = start, tuple(ends), ends[0], starts_prompts
        self._library = _library(self.definition)
        steps = {
            name: _without_prefix(definition[name]) for name in ("normalizer", "pre_tokenizer") if name in definition
        }
        self._unprefixed = None if definition | steps == definition else _library(self.definition | steps)

        spellings = {token: spelling for spelling, token in self._library.get_vocab().items()}
        require(sorted(spellings) == list(range(len(spellings))), "A vocabulary's ids must have no gaps.")
        require(all(token in spellings for token in (start, *ends)), "The start or end token is not in the vocabulary.")
        self.added = self._library.get_added_tokens_decoder()
        self._byte_fallback = definition["model"].get("byte_fallback")
        self._byte_level = any(step.get("type") == "ByteLevel" for step in splitters(definition))
        if not (self._byte_fallback or self._byte_level):
            self.unknown = definition["model"].get("unk_id", self.vocabulary.get(definition["model"].get("unk_token")))
        self.pieces = tuple(
            self.added[token].content.encode() if token in self.added else self._bytes_of(spellings[token])
            for token in range(len(spellings))
        )
        self.markers = {END_OF_TEXT: self.end_of_text} | {t.content: i for i, t in self.added.items() if t.special}
        self._added_texts = [token.content for token in self.added.values()]
        self._added_pattern = re.compile("|".join([*map(re.escape, self._added_texts), r"\Z"]))
        self._marker = END_OF_TEXT if END_OF_TEXT in self._added_texts else self.piece(self.end_of_text)

    def _bytes_of(self, spelling: str) -> bytes:
        """Return the bytes that a token decodes to in the middle of a text.

        Streaming, stop strings and bits per byte all work on these bytes.
        """
        if self._byte_level:
            return unspell(spelling)
        if self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        decode = self._library.decoder.decode if self._library.decoder else " ".join
        return decode(["a", spelling, "a"])[1:].removesuffix(decode(["a", "a"])[1:]).encode()

    @property
    def settings(self) -> dict[str, Any]:
        return {"start": self.start, "ends": list(self.ends), "starts_prompts": self.adds_start}

    @property
    def identity(self) -> object:
        return json.dumps([self.definition, self.settings], sort_keys=True)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._library.get_vocab()

    def _parts(self, text: str, before: str) -> list[tuple[tokenizers.Tokenizer, str, int]]:
        """Split a text into parts to encode. Each part is (library tokenizer, text, offset of the part in `text`).

        A negative offset means that the part begins with an added token from `before`, which the caller must drop. A
        prefix space belongs at the start of a text, and possibly after an added token, but not where a text continues.
        """
        text, before = (part.replace(END_OF_TEXT, self._marker) for part in (text, before))
        if added := next(filter(before.endswith, self._added_texts), ""):
            return [(self._library, added + text, -len(added))]
        if before and self._unprefixed:
            cut = next(self._added_pattern.finditer(text)).start()
            return [(self._unprefixed, text[:cut], 0), (self._library, text[cut:], cut)]
        return [(self._library, text, 0)]

    def encode_array(self, text: str, before: str = "") -> np.ndarray:
        ids = []
        for library, part, offset in self._parts(text, before):
            ids += _encode(library, part)[1 if offset < 0 else 0 :]
        return np.array(ids, np.uint32)

    def word_numbers(self, text: str, before: str = "") -> np.ndarray:
        """Return the index of the word that each token begins in.

        This uses the library's offsets, because normalization (such as lowercasing) can make tokens differ from the
        text.
        """
        begins = []
        for library, part, offset in self._parts(text, before):
            offsets = library.encode(part, add_special_tokens=False).offsets
            begins += [offset + begin for begin, _ in offsets[1 if offset < 0 else 0 :]]
        return np.searchsorted(word_ends(text.replace(END_OF_TEXT, self._marker)), begins, "right")


def _encode(library: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        return library.encode_batch_fast([text], add_special_tokens=False)[0].ids if text else []
    except Exception:  # the library raises only the base Exception class
        for character in sorted(set(text) - {text}):
            _encode(library, character)
        lacking = f"U+{ord(text[0]):04X}"
        raise UsageError(f"This model's tokenizer cannot encode {lacking}. Remove it from the text.") from None


def byte_level_bpe(vocabulary: dict[str, int], merges: list[str]) -> Definition:
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    added = (
        [{"id": vocabulary[END_OF_TEXT], "content": END_OF_TEXT, **SPECIAL_TOKEN}] if END_OF_TEXT in vocabulary else []
    )
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {"version": "1.0", "added_tokens": added, "pre_tokenizer": step, "decoder": dict(step), "model": model}


def definition_of(tokenizer: Tokenizer) -> Definition:
    if isinstance(tokenizer, ForeignTokenizer):
        return tokenizer.definition
    merges = [f"{spell(left)} {spell(right)}" for left, right in recover_merges(tokenizer)]
    return byte_level_bpe(tokenizer.vocabulary, merges)


def with_words(tokenizer: Tokenizer, pattern: str) -> Tokenizer:
    """Return a tokenizer with the same merges, which splits text into words with `pattern` instead of GPT-2's."""
    return ForeignTokenizer(with_pattern(definition_of(tokenizer), pattern), tokenizer.start, tokenizer.ends, False)


def with_pattern(definition: Definition, pattern: str) -> Definition:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [split, definition["pre_tokenizer"] | {"use_regex": False}]
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
