"""`--tokenizer symbols`: one token for each character, or for each space-separated symbol such as a phoneme.

It is a byte-level BPE whose merges build only single characters, so an unseen character falls back to its bytes.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

from minillm.tokenization.foreign import ForeignTokenizer, definition_of, with_pattern
from minillm.tokenization.tokenizer import Tokenizer, spell

Example = tuple[str, str]  # a prompt, which may be empty, and a text
MAX_SYMBOLS = 256  # a field with more different words than this is not made of symbols
nfc, nfd = partial(unicodedata.normalize, "NFC"), partial(unicodedata.normalize, "NFD")
_PROSE = re.compile(r"[A-Z][a-z]+|.*[a-z]{2}[.?!]")  # a capitalized word, or the last word of a sentence
_HANGUL = re.compile("[\uac00-\ud7a3]")


def find_symbols(examples: Iterable[Example]) -> set[str]:
    """Return the symbols of each field whose values are sequences of symbols from a small set.

    Only distinct values are counted, so repeating names or sentences never turns their words into symbols.
    """
    values: defaultdict[int, set[int]] = defaultdict(set)
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for prompt, text in examples:
        for column, value in enumerate([text, *prompt.split("\t")]):
            if len(counts[column]) <= MAX_SYMBOLS and hash(value) not in values[column]:
                values[column].add(hash(value))
                counts[column].update(nfc(value).split())
    symbols = set()
    for column, words in counts.items():
        is_small_set = len(words) <= MAX_SYMBOLS and words.total() >= max(5 * len(words), 3 * len(values[column]))
        is_prose = 2 * sum(count for word, count in words.items() if _PROSE.fullmatch(word)) >= len(values[column])
        if is_small_set and not is_prose:
            symbols |= {word for word in words if not re.fullmatch(r"\d{2,}", word)}  # numbers are split into digits
    return symbols


def train_symbols(examples: Iterable[Example]) -> Tokenizer:
    in_prompts, in_texts = set[str](), set[str]()

    def noting_characters() -> Iterable[Example]:
        for prompt, text in examples:
            in_prompts.update(nfc(prompt))
            in_texts.update(nfc(text))
            yield prompt, text

    symbols, characters = find_symbols(noting_characters()), in_prompts | in_texts
    normalizers: list[dict] = [{"type": "NFC"}]
    if any(map(_HANGUL.match, in_prompts)) and not any(map(_HANGUL.match, in_texts)):
        # A Korean syllable is one character made of two or three letters, and the letters are much easier to learn
        # from. If syllables are never generated, decompose everything, and then recompose the other characters.
        composed = sorted(
            (x for x in characters if nfd(x) != x and not _HANGUL.match(x)), key=lambda x: (-len(nfd(x)), x)
        )
        normalizers = [
            {"type": "NFD"},
            *({"type": "Replace", "pattern": {"String": nfd(x)}, "content": x} for x in composed),
        ]
        characters = set(_HANGUL.sub(lambda syllable: nfd(syllable[0]), "".join(characters)))

    pieces = {x.encode()[:size] for x in characters for size in range(2, len(x.encode()) + 1)}
    tokenizer = Tokenizer.from_merged(sorted(pieces))
    definition = definition_of(tokenizer)
    if symbols:  # a whole word is looked up first, with or without the space before it
        definition, vocabulary = with_pattern(definition, r" ?\S+|\s"), definition["model"]["vocab"]
        definition["model"]["ignore_merges"] = True
        for word in sorted(space + symbol for symbol in symbols for space in ("", " ")):
            vocabulary.setdefault(spell(word.encode()), len(vocabulary))
    definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers} if normalizers[1:] else normalizers[0]
    return ForeignTokenizer(definition, tokenizer.start, tokenizer.ends, False)
