"""The training and validation data of a run, with its tokenizer and its batches."""

import copy
import math
from dataclasses import dataclass
from itertools import pairwise

from minillm.checkpoint import Checkpoint
from minillm.core.parameters import Params
from minillm.core.train import Batch
from minillm.data.batches import Batches
from minillm.data.corpus import Corpus
from minillm.data.store import TokenStore
from minillm.errors import require
from minillm.evaluation.perplexity import SlidingWindow
from minillm.model import ModelConfig
from minillm.storage.runs import FORMAT
from minillm.system import devices
from minillm.system.progress import log
from minillm.tokenization.chat_template import with_template
from minillm.tokenization.foreign import with_words
from minillm.tokenization.symbols import train_symbols
from minillm.tokenization.tokenizer import WORDS, WORDS_WITH_MARKS, Tokenizer, has_marks, train_bpe
from minillm.training.config import vocab_size
from minillm.training.data_defaults import DataKind
from minillm.training.validation_split import TrainValSplit

LONG_CONTEXT = 1024  # to fit a laptop, a Llama with a longer context is fine-tuned on sequences of SHORT_CONTEXT
SHORT_CONTEXT = 128
MAX_AUTO_CONTEXT = 4096  # the maximum default context of a new model, when it grows to fit the longest example
LONGEST_SAMPLE = 512  # the same limit, when each line of the data is a separate sequence


@dataclass(frozen=True)
class Data:
    batches: Batches
    split: TrainValSplit
    val_store: TokenStore
    sliding: SlidingWindow  # the sliding window that validation uses
    init: Params  # the weights from --init, which are kept only until they are copied to the devices
    first_format: int = FORMAT  # the checkpoint format in which the run began
    by_exact_match: bool = False  # the best checkpoint is chosen by exact match, and not by loss

    def batch(self, step: int) -> Batch:
        """Return the batch for a step, counting from 1.

        The batch depends only on the seed and the step, so resuming needs no data loader state.
        """
        places, loss_weights = self.batches.at(step - 1)
        return Batch(devices.load_rows(places, self.batches.store.at), loss_weights)

    def epochs(self, steps: int) -> float:
        return steps * self.batches.size / self.batches.per_epoch


def make_tokenizer(name: object, text: Corpus, base: Checkpoint | None, given: Tokenizer | None) -> Tokenizer:
    """Return the run's tokenizer. A fine-tuned model keeps its own, and a new one is configured for the data."""
    if base:
        tokenizer = copy.copy(base.tokenizer)
    else:
        if name == "symbols":
            given = train_symbols((piece.document.prompt or "", piece.text) for piece in text.pieces())
        tokenizer = copy.copy(given or Tokenizer.named(str(name)) or _learn_bpe(text, vocab_size(name) or 0))
        tokenizer.samples, tokenizer.separator = (
            text.stats.are_samples,
            text.stats.are_pairs and len(text.stats.prompt_ends) > 1,
        )
        if not text.stats.chats:
            tokenizer.chat_template = None
    tokenizer.examples = text.stats.are_samples or text.stats.has_loss_mask
    return with_template(tokenizer) if text.stats.chats else tokenizer


def _learn_bpe(text: Corpus, size: int) -> Tokenizer:
    sample = list(text.sample())
    pattern = WORDS_WITH_MARKS if has_marks(sample) else WORDS
    tokenizer = train_bpe(sample, size, pattern)
    if tokenizer.vocab_size < size:
        log.info(
            f"The text has too few distinct words for bpe:{size}, so the vocabulary size is {tokenizer.vocab_size}."
        )
    return tokenizer if pattern == WORDS else with_words(tokenizer, pattern)


def unspaced(store: TokenStore, kind: DataKind, is_fine_tuned: bool) -> str:
    """Return the characters that are followed directly by more text, and never by a space.

    `minillm task` inserts no space after these characters. In prompt-completion examples, only the boundary between the
    prompt and the completion counts. Prose contains spaces, so none of its characters qualify.
    """
    decode = store.tokenizer.decode
    if store.has_pairs:
        bodies = store.extents[:: max(1, len(store.extents) // 2000), 1]
        joins = {(decode(row[:4])[-1], decode(row[4:])[0]) for row in store.tokens(bodies - 4, 8)}
    elif is_fine_tuned or store.template:
        return store.tokenizer.unspaced * is_fine_tuned
    else:
        text = decode(store.span(0, min(len(store), 2**17)))
        joins = set(pairwise(text)) if kind.has_whole_lines or " " not in text else set()
    return "".join(sorted({a for a, b in joins if not b.isspace()} - {a for a, b in joins if b == " "}))


def choose_context(
    given: int | None,
    model: ModelConfig,
    is_fine_tuned: bool,
    store: TokenStore,
    val_store: TokenStore,
    whole_lines: bool,
) -> tuple[int, int]:
    """Return the training sequence length and the validation window length.

    Unless --context is given, the context grows so that no prompt-completion example or chat is truncated.
    """
    is_long_llama = is_fine_tuned and model.block == "llama" and model.context > LONG_CONTEXT
    is_short = is_long_llama or (model.future and model.future.drafts_only)
    context = given or min(SHORT_CONTEXT if is_short else model.context, model.context)
    if store.has_loss_mask:
        longest = int(max(store.lengths.max(), val_store.lengths.max() if val_store.has_loss_mask else 0))
        fitting, most = 8 * math.ceil(longest / 8), model.context if is_fine_tuned else MAX_AUTO_CONTEXT
        kind = "chats" if store.template else "examples"
        if not given and longest > context:
            require(
                longest <= most,
                f"The longest of the {kind} has {longest:,} tokens, and at most {most:,} fit. "
                f"Shorten it, or give --context {most} to truncate longer examples.",
            )
            context = min(fitting, most)
            log.info(f"The context is {context}, to fit the longest example. A lower --context takes less memory.")
        if count := int((store.lengths > context).sum()):
            log.warning(
                f"{count:,} of {len(store.lengths):,} {kind} exceed the context of {context}. Truncation removes the "
                f"start of the prompt first, then the end of the answer. --context {fitting} fits them all."
            )
    elif whole_lines and not (given or is_fine_tuned):
        context = max(context, min(LONGEST_SAMPLE, 8 * math.ceil(store.lengths.max() / 8)))
    window = model.context if is_fine_tuned and not is_short else context
    if is_fine_tuned and window != model.context:
        log.info(f"Validation uses a window of {window:,} tokens, whereas `eval` would use {model.context:,}.")
    return context, window


def coverage(epochs: float) -> str:
    """Format a number of epochs, as in "1.1 epochs" or "0.02 epochs". Below 1, keep two significant digits."""
    return f"{epochs:,.1f} epochs" if epochs >= 0.995 else f"{epochs:.2g} epochs"
