"""The text, tokenizer and batches that a config asks for, and what the user should know of them."""

import math
from pathlib import Path

from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.storage import native, runs
from minillm.system.disk import as_paths
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.text.corpus import Corpus
from minillm.text.files import SHEETS, ReadOptions, format_of
from minillm.text.splits import find_splits
from minillm.text.store import TokenStore
from minillm.text.tokenizer import END_OF_TEXT, Tokenizer, train_bpe
from minillm.training.config import TrainConfig, lengths, vocab_size

MAYBE_ROWS = ".json", *SHEETS


def open_corpora(config: TrainConfig) -> tuple[Corpus, Corpus]:
    """Training and validation text."""
    reading = ReadOptions(config.text_field, config.prompt_field, config.encoding)
    sources = as_paths(config.data), as_paths(config.val_data)
    groups = find_splits(*sources, reading)
    text, val_text = Corpus.from_groups(groups, reading)
    text = text if config.data else Corpus.embedded()
    return (text, val_text) if groups[1] else text.split(config.hold_out)


def is_older(run: Path) -> bool:
    """Whether a run began before format 3, when some data was read in another way."""
    return runs.read_marker(run).get("format") in (1, 2) and bool(runs.saved_steps(run))


def refuse_if_read_anew(config: TrainConfig, checkpoint: Path, texts: tuple[Corpus, Corpus], same_text: bool) -> None:
    """For a checkpoint of an older run that this command began, and would now continue on other tokens."""
    paths = [Path(source).expanduser() for source in (*as_paths(config.data), *as_paths(config.val_data))]
    suspects = [x for x in paths if x.is_dir() or format_of(x) in MAYBE_ROWS or x.suffix.lower() in (".xz", ".bz2")]
    run, cause = checkpoint.parent, None
    if suspects and not same_text:
        cause = f"{suspects[0]} gives other text now. It has changed, or that release misread it"
        cause += " (a sheet's header, a folder's splits or metadata, instruction rows, or a padded archive)"
    elif same_text and texts[0].stats.has_loss_mask and not runs.read_result(run):
        tokenizer = native.read_tokenizer(checkpoint)
        ends = (END_OF_TEXT, *map(tokenizer.piece, tokenizer.ends))
        if any(piece.text.endswith(ends) for piece in texts[0].pieces()):
            cause = "that release gave a second end token to completions that have one"
    remedy = f"Choose a new --out, with --init {run} to build on it, or finish it with that release."
    require(not cause, f"{run} holds a run of an earlier release, and {cause}. {remedy}")


def warn_of_leaks(text: Corpus, val_text: Corpus) -> None:
    held_out = list(val_text.fingerprints())
    shared = set(held_out).intersection(text.fingerprints())
    if count := sum(fingerprint in shared for fingerprint in held_out):
        log.warning(
            f"{count:,} of {len(held_out):,} validation documents ({share(count / len(held_out))}) also stand in the "
            "training data, so validation will flatter the model."
        )


def make_tokenizer(name: str, text: Corpus) -> Tokenizer:
    if fixed := Tokenizer.named(name):
        return fixed
    tokenizer = train_bpe(text.sample(), vocab_size(name))
    if tokenizer.vocab_size < vocab_size(name):
        log.info(f"The text is too short for {name}, so the vocabulary has {tokenizer.vocab_size} tokens.")
    return tokenizer


def check_batches(batches: Batches, text: Corpus) -> None:
    store, context = batches.store, batches.context
    require(
        store.has_loss_mask or len(store) > context,
        f"Too little text: {text.name} has {len(store) - 1} tokens, fewer than the context of {context}. "
        "Give more text, or lower --context.",
    )
    if store.has_loss_mask and (count := int((store.lengths > context).sum())):
        examples = f"{count:,} of {batches.per_epoch:,} {'chats' if store.template else 'pairs'}"
        log.warning(
            f"{examples} exceed the context of {context}. They lose the beginning of the prompt, and then the end of "
            f"the answer, so the model may not learn to stop. --context {fitting_context(store)} fits them all."
        )


def lengths_that_fit(config: TrainConfig, model: ModelConfig, store: TokenStore, run: Path) -> tuple[int, int]:
    """`lengths`, but pairs are not cut to a default that --init's model could exceed. An older run keeps its own."""
    context, window = lengths(config, model)
    fitting = min(fitting_context(store), model.context) if store.has_loss_mask else 0
    if fitting <= context or config.context or config.drafts_only or is_older(run):
        return context, window
    log.info(f"The context is {fitting}, for the longest example. A lower --context takes less memory.")
    return fitting, max(window, fitting)


def fitting_context(store: TokenStore) -> int:
    return 8 * math.ceil(store.lengths.max() / 8)


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.02 else f"{100 * fraction:.2g}%"


def coverage(epochs: float) -> str:
    return f"{share(epochs)} of the text" if epochs < 0.995 else f"the text {epochs:,.1f} times"
