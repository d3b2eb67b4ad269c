"""What evaluation and decoding work on."""

from dataclasses import dataclass

from minillm.model.gpt import GPT
from minillm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model and the tokenizer that it reads, after `step` steps of training here."""

    model: GPT
    tokenizer: Tokenizer
    step: int = 0
    tokens_trained: int | None = None  # None for a model trained elsewhere
