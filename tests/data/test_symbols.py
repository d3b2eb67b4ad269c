"""`--tokenizer symbols` gives a token to each character, or to each space-separated symbol."""

import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minillm.tokenization.symbols import nfc, train_symbols

PHONEMES = ["aː", "t͡ʃ", "ə", "k", "ɛi̯"]


def pieces(tokenizer, text):
    return [tokenizer.piece(token) for token in tokenizer.encode(text)]


def test_a_phoneme_is_one_token_and_a_word_is_spelled_in_characters():
    rng = random.Random(0)
    examples = [("".join(rng.choices("abçé", k=6)), " ".join(rng.choices(PHONEMES, k=5))) for _ in range(99)]
    tokenizer = train_symbols(examples)
    assert pieces(tokenizer, "t͡ʃ aː ɛi̯") == ["t͡ʃ", " aː", " ɛi̯"]
    assert pieces(tokenizer, "çaéb") == list("çaéb") and len(tokenizer.encode("ж")) == 2  # unseen, so its bytes


@pytest.mark.parametrize(
    "texts",
    [
        [f"{a} {b}" for a in ("Anna", "Ben", "Carl") for b in ("Berg", "Cole", "Dunn")] * 50,
        [f"the {a} saw a {b}." for a in ("cat", "dog", "cow", "hen") for b in ("rat", "fox", "owl")] * 50,
        ["good morning to you", "see you next week"] * 500,
    ],
    ids=["names", "sentences", "repeats"],
)
def test_names_and_sentences_stay_in_characters(texts):
    assert pieces(train_symbols(("", text) for text in texts), texts[0]) == list(texts[0])


@given(st.text("aeé\u0301 한글\t🙂", max_size=12), st.booleans())
def test_composed_and_decomposed_text_gives_the_same_tokens(text, in_prompts_only):
    tokenizer = train_symbols([("é한글", "e")] if in_prompts_only else [("", "é한글")])
    tokens = tokenizer.encode(text)
    assert tokens == tokenizer.encode(unicodedata.normalize("NFD", text)) and nfc(tokenizer.decode(tokens)) == nfc(text)
    assert len(tokenizer.encode("한")) == (3 if in_prompts_only else 1)
