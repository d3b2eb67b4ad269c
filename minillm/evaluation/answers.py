"""Scoring a model's answers to prompts. A prompt may have several correct answers, and any of them counts."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from minillm.checkpoint import Checkpoint
from minillm.data.store import TokenStore
from minillm.evaluation.packing import Span
from minillm.evaluation.spans import score_spans
from minillm.generation.generate import extend_all
from minillm.generation.options import Beam, Greedy, Options
from minillm.generation.texts import TextSequence
from minillm.model import GPT
from minillm.system.progress import Reporter, log
from minillm.tokenization.symbols import nfc
from minillm.tokenization.tokenizer import END_OF_TEXT


def exact_match(model: GPT, store: TokenStore, window: int, max_tokens: float = math.inf) -> float:
    """Return the fraction of distinct prompts for which greedy decoding gives a listed answer, and then ends.

    This needs no decoding: greedy decoding gives an answer exactly if each of its tokens is the most likely one.
    To keep within `max_tokens`, examples are sampled by the hash of their prompt, so a prompt keeps all its answers.
    """
    extents = store.extents[store.extents[:, 5].argsort(kind="stable")]
    extents = extents[: 1 + np.searchsorted((extents[:, 2] - extents[:, 0]).cumsum(), max_tokens)]
    fitting = extents[extents[:, 2] - extents[:, 0] <= window + 1]  # a longer example counts as wrong
    spans = (Span(store.span(begin, end), end - body) for begin, body, end in fitting[:, :3].tolist())
    is_right = [scored.greedy for scored in score_spans(model, spans, window, judge=True)]
    return len(set(fitting[is_right, 5])) / len(set(extents[:, 5]))


class Answer(NamedTuple):
    """A prediction, and its distance from the closest reference."""

    prediction: str
    correct: bool
    character_edits: int
    token_edits: int
    reference_tokens: int


def answer_prompts(
    checkpoint: Checkpoint, prompts: list[tuple[str, list[str]]], beams: int | None, progress: Reporter
) -> list[Answer]:
    """Generate an answer to each prompt, and compare it with the prompt's references.

    If no reference fits in the context together with the prompt, the prediction is empty.
    """
    tokenizer, context = checkpoint.tokenizer, checkpoint.model.config.context
    options = Options(Beam(width=beams) if beams else Greedy())
    sizes = [[len(tokenizer.encode_pair(prompt, x)[1]) for x in references] for prompt, references in prompts]
    limit, texts = 2 * max(map(max, sizes), default=0) + 16, []  # a longer prediction is certainly wrong
    for (prompt, _), own in zip(prompts, sizes, strict=True):
        ids = tokenizer.encode_prompt(prompt)
        room = context + 1 - len(ids)  # the last token is never fed to the model
        texts.append(TextSequence(tokenizer, prompt, ids, (), min(room, limit) if min(own) <= room else 0))
    extend_all(checkpoint, [text for text in texts if not text.finish], options, progress)
    if cut := sum(text.finish == "length" and bool(text.tokens) for text in texts):
        log.info(
            f"{cut:,} predictions were truncated at the end of the context or at {limit:,} tokens, and count as wrong."
        )
    return [_compare(text, references) for text, (_, references) in zip(texts, prompts, strict=True)]


def _compare(text: TextSequence, references: Iterable[str]) -> Answer:
    def tokens(string: str) -> list[bytes]:
        """Return the bytes of each token without leading spaces, so that "a" and " a" count as the same token."""
        pieces = (text.tokenizer.pieces[token] for token in text.tokenizer.encode(string))
        return [piece.lstrip(b" ") or piece for piece in pieces]

    prediction = nfc(text.text)
    answers = [nfc(text.tokenizer.strip_after_end(x).removesuffix(END_OF_TEXT)) for x in references]
    character_edits = min(Levenshtein.distance(prediction, x) for x in answers)
    token_edits, length = min((Levenshtein.distance(tokens(prediction), x), len(x)) for x in map(tokens, answers))
    return Answer(text.text, text.finish == "end" and not character_edits, character_edits, token_edits, length)
