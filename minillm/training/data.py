"""The text that a run trains and validates on, its tokenizer, and its batches."""

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from minillm.errors import require
from minillm.evaluation.perplexity import SlidingWindow
from minillm.model.weights import Params
from minillm.storage import runs, sources
from minillm.storage.checkpoint import Checkpoint
from minillm.system import devices
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.text.chat import with_template
from minillm.text.corpus import HOLD_OUT, Corpus
from minillm.text.files import ReadOptions
from minillm.text.splits import find_splits
from minillm.text.store import TokenStore
from minillm.text.tokenizer import Tokenizer, train_bpe
from minillm.training.config import TrainConfig, vocab_size
from minillm.training.plan import Plan

LONG_CONTEXT = 1024  # a Llama with more is tuned on sequences of SHORT_CONTEXT, to fit a laptop
SHORT_CONTEXT = 128
MOST_FITTED = 4096  # the longest context that a new model gets unasked, for its longest pair


class Batch(NamedTuple):
    tokens: Int[Array, "batch time+1"]
    loss_weights: Float[Any, "batch time"]  # how much each target counts: 0 for a prompt or padding

    @property
    def inputs(self) -> Int[Array, "batch time"]:
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Int[Array, "batch time"]:
        return self.tokens[:, 1:]

    def split(self, count: int) -> "Batch":
        """With a first axis of micro-batches, each of which is spread over all devices."""
        tokens, loss_weights = (x.reshape(count, -1, x.shape[1]) for x in self)
        return Batch(jax.lax.with_sharding_constraint(tokens, devices.split_along(1)), loss_weights)


@dataclass(frozen=True)
class Data:
    batches: Batches
    val_text: Corpus
    val_store: TokenStore
    sliding: SlidingWindow  # of validation
    init: Params  # --init's weights, until the devices have them

    def batch(self, step: int) -> Batch:
        """A function of the seed and the step alone, so resuming needs no state. The first step is 1."""
        begins, loss_weights = self.batches.at(step - 1)
        length = loss_weights.shape[1] + 1
        read = functools.partial(self.batches.store.tokens, length=length)
        return Batch(devices.load_rows(begins, length, read), loss_weights)

    def epochs(self, steps: int) -> float:
        return steps * self.batches.size / self.batches.per_epoch


def dropout_rng(plan: Plan, step: int) -> Array:
    """One for each row, so that splitting a batch changes nothing."""
    return _keys(np.uint32(plan.seed), step - 1, plan.batch_size)


@functools.partial(jax.jit, static_argnums=2)
def _keys(seed: Array, index: int, rows: int) -> Array:
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), index), rows)


class Texts(NamedTuple):
    train: Corpus
    val: Corpus
    name: str
    hold_out: int | None  # the most that was held out, if not the default


def open_texts(config: TrainConfig) -> Texts:
    reading = ReadOptions(config.text_field, config.prompt_field, config.encoding)
    data, val_data = (given if isinstance(given, tuple) else () for given in (config.data, config.val_data))
    groups = find_splits(data, val_data, reading)
    text, val_text = Corpus.from_groups(groups, reading)
    if isinstance(config.data, Corpus):
        text, name = config.data, "corpus"
    elif data:
        name = Path(data[0]).resolve().stem
    else:
        log.info("There is no --data, so the text is Python's help topics.")
        text, name = Corpus.embedded(), "pydoc"
    if os.name == "nt":
        name = name.replace(":", "-")  # as in wikitext-2:train
    val_text = config.val_data if isinstance(config.val_data, Corpus) else val_text
    if config.val_data or groups[1]:
        return Texts(_apart_from(text, val_text, keep=bool(config.val_data)), val_text, name, None)
    hold_out = _unseen_by_the_base(config, text)
    return Texts(*text.split(hold_out), name, hold_out)


def _apart_from(text: Corpus, val_text: Corpus, keep: bool) -> Corpus:
    """A data set's own validation documents are not trained on. What a user names as --val-data is their choice."""
    held_out, trained = val_text.fingerprints(), text.fingerprints()
    shared = set(held_out).intersection(trained)
    count = f"{sum(x in shared for x in held_out):,} of {len(held_out):,} validation documents"
    if shared and keep:
        log.warning(f"{count} also stand in the training data, so validation will flatter the model.")
    elif shared:
        log.info(f"{count} also stand in the training split, and are left out of that.")
        return text.only({number for number, x in enumerate(trained) if x not in shared})
    return text


def _unseen_by_the_base(config: TrainConfig, text: Corpus) -> int | None:
    """If --init's model was trained on this text, only what it held out can validate."""
    init = config.init
    folder = sources.locate(init, weights=False) if isinstance(init, str | os.PathLike) else init and init.folder
    training = folder and folder.is_dir() and runs.read_header(folder)["training"]
    if not training or config.drafts_only:
        return config.hold_out
    trained_on, theirs = training["settings"]["data"], training["hold_out"] or HOLD_OUT
    require(trained_on != text.stats.digest, f"--init's model was trained on all of {text.name}. Give --val-data.")
    if theirs < (config.hold_out or HOLD_OUT) and text.split(theirs)[0].stats.digest == trained_on:
        log.info(f"--init's model was trained on this text, so only its {theirs:,} held-out characters validate.")
        return theirs
    return config.hold_out


def make_tokenizer(name: str | None, texts: Texts, start: Checkpoint | None) -> Tokenizer:
    tokenizer = start.tokenizer if start else Tokenizer.named(str(name))
    if not tokenizer:
        tokenizer = train_bpe(texts.train.sample(), vocab_size(str(name)))
        if tokenizer.vocab_size < vocab_size(str(name)):
            log.info(f"The text is too short for {name}, so the vocabulary has {tokenizer.vocab_size} tokens.")
    return with_template(tokenizer) if texts.train.stats.chats else tokenizer


def choose_context(plan: Plan, store: TokenStore, val_store: TokenStore, name: str) -> tuple[int, int]:
    """The length of a training sequence, and of a window in validation. Unasked, no pair or chat is cut."""
    model = plan.model
    is_long_llama = plan.init and model.block == "llama" and model.context > LONG_CONTEXT
    is_short = is_long_llama or (model.future and model.future.drafts_only)
    context = plan.context or min(SHORT_CONTEXT if is_short else model.context, model.context)
    if store.has_loss_mask:
        longest = int(max(store.lengths.max(), val_store.lengths.max() if val_store.has_loss_mask else 0))
        fitting, most = 8 * math.ceil(longest / 8), model.context if plan.init else MOST_FITTED
        kind = "chats" if store.template else "pairs"
        if not plan.context and longest > context:
            require(
                longest <= most,
                f"The longest of the {kind} has {longest:,} tokens, and at most {most:,} fit. "
                f"Shorten it, or give --context {most} to cut what is longer.",
            )
            context = min(fitting, most)
            log.info(f"The context is {context}, for the longest example. A lower --context takes less memory.")
        if count := int((store.lengths > context).sum()):
            log.warning(
                f"{count:,} of {len(store.lengths):,} {kind} exceed the context of {context}. They lose the beginning "
                f"of the prompt, and then the end of the answer. --context {fitting} fits them all."
            )
    require(
        store.has_loss_mask or len(store) > context,
        f"Too little text: {name} has {len(store) - 1} tokens, fewer than the context of {context}. "
        "Give more text, or lower --context.",
    )
    window = model.context if plan.init and not is_short else context
    if plan.init and window != model.context:
        log.info(f"Validation has a window of {window:,} tokens, where `eval` would use {model.context:,}.")
    return context, window


def coverage(epochs: float) -> str:
    if epochs >= 0.995:
        return f"the text {epochs:,.1f} times"
    return f"{epochs:.0%} of the text" if epochs >= 0.02 else f"{100 * epochs:.2g}% of the text"
