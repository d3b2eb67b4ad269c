"""Defaults that depend on the kind of data. Short examples need different hyperparameters from prose."""

import math
from itertools import islice
from typing import Any, NamedTuple

from minillm.data.corpus import SHORT, Corpus, CorpusStats
from minillm.tokenization.symbols import find_symbols
from minillm.training.config import TrainConfig
from minillm.training.presets import fill, with_defaults


class DataKind(NamedTuple):
    stats: CorpusStats
    length: float  # the mean length of an example, in characters or symbols

    @classmethod
    def of(cls, text: Corpus) -> "DataKind":
        stats, length = text.stats, text.stats.characters / text.stats.count
        if (stats.are_pairs or stats.are_samples) and length <= 10 * SHORT:
            first = [(x.prompt or "", "".join(x.blocks)) for x in islice(text.documents(), 2000)]
            symbols = find_symbols(first)
            length -= sum(len(word) for x in first for word in " ".join(x).split() if word in symbols) / len(first)
        return cls(stats, length)

    @property
    def is_short(self) -> bool:
        return self.length <= SHORT

    @property
    def has_short_pairs(self) -> bool:
        return self.stats.are_pairs and self.is_short

    @property
    def suits_symbols(self) -> bool:
        """Whether the `symbols` tokenizer suits the data better than BPE.

        With BPE, a short prompt could end inside a token, and text without spaces would get very long tokens.
        """
        return self.is_short or ((self.stats.are_pairs or self.stats.are_samples) and not self.stats.has_spaces)

    @property
    def has_whole_lines(self) -> bool:
        """Whether each line or record is a separate training sequence, instead of a part of continuous text."""
        return self.stats.are_samples and self.suits_symbols


def data_defaults(asked: TrainConfig, kind: DataKind, base_context: int | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if not (asked.init or str(asked.preset).startswith("gpt2")):
        defaults |= {"tokenizer": "symbols"} if kind.suits_symbols else {}
        defaults |= {"preset": "seq2seq"} if kind.has_short_pairs else {}
    config = with_defaults(fill(asked, defaults))
    if kind.has_whole_lines and config.batch_size:  # keep about as many tokens in a batch as continuous text would have
        tokens = config.batch_size * (config.context or min(base_context or 64, 128))
        defaults["batch_size"] = 2 ** round(math.log2(max(8, tokens / (kind.length + 1))))
    if kind.has_short_pairs and not asked.init and config.batch_size and (config.steps or config.epochs):
        epochs = config.epochs or (config.steps or 0) * config.batch_size / kind.stats.count
        defaults |= regularization(epochs, config.dropout or 0)
    return defaults


def regularization(epochs: float, min_dropout: float = 0.0) -> dict[str, float]:
    """Return dropout and weight decay for short prompt-completion examples. Both grow with the number of epochs."""
    dropout = 0.0 if epochs < 20 else 0.1 if epochs < 100 else 0.15
    return {"dropout": max(min_dropout, dropout), "weight_decay": round(min(0.5, max(0.1, epochs**0.5 / 25)), 1)}
