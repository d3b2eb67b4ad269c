"""What evaluation and decoding work on."""

from dataclasses import dataclass

from minillm.errors import require
from minillm.model.gpt import GPT
from minillm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model and the tokenizer that it reads, after `step` steps of training here."""

    model: GPT
    tokenizer: Tokenizer
    step: int = 0
    tokens_trained: int | None = None  # None for a model trained elsewhere

    def __post_init__(self) -> None:
        ours, theirs = self.model.config.vocab_size, self.tokenizer.vocab_size
        require(theirs <= ours, f"The tokenizer has {theirs:,} tokens, and the model only {ours:,}.")
