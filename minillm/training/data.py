"""The text, tokenizer and batches that a config asks for, and what the user should know of them."""

import math

from minillm.errors import require
from minillm.system.disk import as_paths
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.text.corpus import Corpus
from minillm.text.files import Reading
from minillm.text.splits import find_splits
from minillm.text.store import TokenStore
from minillm.text.tokenizer import Tokenizer, train_bpe
from minillm.training.config import TrainConfig, vocab_size


def open_corpora(config: TrainConfig, format_1: bool = False) -> tuple[Corpus, Corpus]:
    """Training and validation text."""
    reading = Reading(config.text_field, config.prompt_field, config.encoding, format_1)
    sources = as_paths(config.data), as_paths(config.val_data)
    groups = sources if format_1 else find_splits(*sources, reading)
    text, val_text = Corpus.from_groups(groups, reading)
    text = text if config.data else Corpus.embedded()
    return (text, val_text) if groups[1] else text.split(config.hold_out)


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
        store.pairs or len(store) > context,
        f"Too little text: {text.name} has {len(store) - 1} tokens, fewer than the context of {context}. "
        "Give more text, or lower --context.",
    )
    if store.pairs and (count := int((store.lengths > context).sum())):
        log.warning(
            f"{count:,} of {batches.per_epoch:,} pairs exceed the context of {context}, and lose the beginning of "
            f"the prompt, then the end of the answer. --context {fitting_context(store)} fits them all."
        )


def fitting_context(store: TokenStore) -> int:
    return 8 * math.ceil(store.lengths.max() / 8)


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.02 else f"{100 * fraction:.2g}%"


def coverage(epochs: float) -> str:
    return f"{share(epochs)} of the text" if epochs < 0.995 else f"the text {epochs:,.1f} times"
