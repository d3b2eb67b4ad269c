"""What evaluation and decoding work on."""

import os
from dataclasses import dataclass

from minillm.errors import require
from minillm.model.gpt import GPT
from minillm.model.weights import require_model_class
from minillm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model and the tokenizer that it reads, after `step` steps of training here."""

    model: GPT
    tokenizer: Tokenizer
    step: int = 0
    tokens_trained: int | None = None  # None for a model trained elsewhere

    def __post_init__(self) -> None:
        require_model_class(type(self.model))
        ours, theirs = self.model.config.vocab_size, self.tokenizer.vocab_size
        require(theirs <= ours, f"The tokenizer has {theirs:,} tokens, and the model only {ours:,}.")


def require_checkpoint(given: object) -> None:
    folder = os.fspath(given) if isinstance(given, str | os.PathLike) else getattr(given, "run", None)
    remedy = (
        f"Open it first: minillm.load({folder!r})." if folder else "Use load(path) or Checkpoint(model, tokenizer)."
    )
    require(isinstance(given, Checkpoint), f"A Checkpoint is needed, not a {type(given).__name__}. {remedy}")
