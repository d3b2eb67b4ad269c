"""Another model's tokenizer.json, run by the `tokenizers` library.

Streaming, stop texts, bits per byte and tokenizing in pieces all need tokens that are plain bytes of the text and never
span the start of white space. Byte-level BPE gives that. A tokenizer that does not is refused.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from minillm.errors import UsageError, require
from minillm.text.tokenizer import END_OF_TEXT, Tokenizer, unspell


def splitters(definition: dict[str, Any]) -> list[dict[str, Any]]:
    """The steps that cut text into words."""
    splitter = definition.get("pre_tokenizer") or {}
    return splitter.get("pretokenizers", [splitter])


def unsupported(definition: dict[str, Any]) -> str | None:
    model, steps = definition.get("model", {}), splitters(definition)
    kinds = [step.get("type") for step in steps]
    if model.get("type", "BPE") != "BPE":
        return f"a {model['type']} model"
    if definition.get("normalizer"):
        return f"a normalizer ({definition['normalizer'].get('type')}), which changes the text"
    if kinds not in (["ByteLevel"], ["Digits", "ByteLevel"]) or not steps[-1].get("use_regex", True):
        return f"the pre_tokenizer {kinds}"
    if steps[-1].get("add_prefix_space") and len(steps) > 1:
        return "add_prefix_space after splitting digits"
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            return f"the option {option}"
    for token in definition.get("added_tokens", []):
        if any(map(token.get, ("lstrip", "rstrip", "single_word"))) or re.search(r"\s", token["content"]):
            return f"the added token {token['content']!r}, which holds or depends on white space"
    return None


class ForeignTokenizer(Tokenizer):
    def __init__(self, definition: dict[str, Any], start: int, ends: Sequence[int], starts_prompts: bool):
        self.definition = definition | {"truncation": None, "padding": None}
        self.start, self.ends, self.end_of_text, self.starts_prompts = start, tuple(ends), ends[0], starts_prompts
        self._library = tokenizers.Tokenizer.from_str(json.dumps(self.definition))
        self._unprefixed = self._library
        if splitters(definition)[-1].get("add_prefix_space"):
            self._unprefixed = tokenizers.Tokenizer.from_str(json.dumps(self.definition))
            self._unprefixed.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)

        spellings = {token: spelling for spelling, token in self._library.get_vocab().items()}
        require(sorted(spellings) == list(range(len(spellings))), "A vocabulary's ids must have no gaps.")
        require(all(token in spellings for token in (start, *ends)), "The start or end token is not in the vocabulary.")
        self.added = self._library.get_added_tokens_decoder()
        self.pieces = tuple(
            self.added[token].content.encode() if token in self.added else unspell(spellings[token])
            for token in range(len(spellings))
        )
        self.markers = {END_OF_TEXT: self.end_of_text} | {t.content: i for i, t in self.added.items() if t.special}
        self._cutters = END_OF_TEXT, *(token.content for token in self.added.values())
        self._cuts = re.compile("|".join(map(re.escape, self._cutters)))
        self._has_marker = any(token.content == END_OF_TEXT for token in self.added.values())
        self._lacking = {bytes([byte]) for byte in range(256)} - set(self.pieces)

    @property
    def settings(self) -> dict[str, Any]:
        return {"start": self.start, "ends": list(self.ends), "starts_prompts": self.starts_prompts}

    @property
    def identity(self) -> object:
        return json.dumps([self.definition, self.settings], sort_keys=True)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._library.get_vocab()

    def encode_array(self, text: str, before: str = "") -> np.ndarray:
        encoded = text.encode()
        if lacking := next((byte for byte in self._lacking if byte in encoded), None):  # the library would drop it
            character = next(character for character in text if lacking in character.encode())
            raise UsageError(f"This model's tokenizer cannot spell U+{ord(character):04X}. Remove it from the text.")
        if not self._has_marker:
            text = text.replace(END_OF_TEXT, self.piece(self.end_of_text))
        # A prefix space belongs at the beginning and after an added token, not where a text carries on.
        first = not before or before.endswith(self._cutters)
        cut = 0 if first else found.start() if (found := self._cuts.search(text)) else len(text)
        parts = (self._unprefixed, text[:cut]), (self._library, text[cut:])
        ids = [library.encode_batch_fast([part], add_special_tokens=False)[0].ids for library, part in parts if part]
        return np.array(sum(ids, []), np.uint32)
