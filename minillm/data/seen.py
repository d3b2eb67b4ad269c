"""A checkpoint's record of the text that it was trained on, so that this text is never mistaken for held-out text."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minillm.data.chunks import BLANK, Units, among, chunk_corpus, distinct
from minillm.data.corpus import Corpus
from minillm.data.documents import Document, Documents
from minillm.data.files import lines_of
from minillm.data.overlap import sample_windows
from minillm.system import disk
from minillm.system.progress import log

NO_KEYS = np.zeros(0, np.uint32)
CHANCE_OVERLAP = 0.03  # unrelated texts may share this fraction of their chunks by chance
FEWEST_MATCHES = 4  # fewer matching windows could be a shared header or license, and say little about a short text


class Seen(NamedTuple):
    """The sorted keys of the chunks and files that a model was trained on, and of the chunks held out from it."""

    trained: np.ndarray = NO_KEYS
    held_out: np.ndarray = NO_KEYS
    files: np.ndarray = NO_KEYS
    windows: np.ndarray = NO_KEYS  # a sample of the prose that was trained on; see `sample_windows`

    def after(self, sources: Iterable[Units], held_out: np.ndarray, files: Iterable[Path] = ()) -> "Seen":
        new = (x[~among(units.keys, held_out)] for units in sources for x in units.recorded_keys)
        trained, held_out = distinct(self.trained, *new), distinct(self.held_out, held_out)
        return Seen(trained, held_out[~among(held_out, trained)], distinct(self.files, file_keys(files)), self.windows)

    def with_windows(self, trained: Corpus, held_out: Corpus) -> "Seen":
        """Add the windows of `trained`. A window that is also held out belongs to a template, and is not recorded."""
        new = sample_windows(trained)
        return self._replace(windows=distinct(self.windows, new[~among(new, sample_windows(held_out))]))

    def fraction_copied(self, text: Corpus) -> float:
        """Estimate the fraction of the text that was trained on, with any line breaks."""
        windows = sample_windows(text) if len(self.windows) else NO_KEYS
        matches = int(among(windows, self.windows).sum())
        return matches / len(windows) if matches >= FEWEST_MATCHES else 0.0

    def was_trained_on(self, units: Units) -> np.ndarray:
        keys = *units.recorded_keys, units.prompt_keys
        return np.any([among(x, self.trained) for x in keys], axis=0) & (units.digests != BLANK)

    def fraction_trained(self, sources: Iterable[Units], except_keys: np.ndarray = NO_KEYS) -> float:
        trained = total = 0
        for x in sources:
            counts = self.was_trained_on(x) & ~among(x.keys, except_keys)
            trained, total = trained + int(x.sizes[counts].sum()), total + int(x.sizes.sum())
        return trained / max(1, total)

    def fraction_in_another_form(self, documents: Documents, own: list[Units]) -> float:
        """Return the fraction that was trained on as separate lines or as one text, and not as the chunks in `own`."""

        def as_lines() -> Iterator[Document]:
            return (Document([line], fields={}) for x in documents() for line in lines_of(x.blocks, Path(x.source)))

        def joined() -> Iterator[str]:
            for x in documents():
                yield from chain([] if x.prompt is None else [x.prompt, "\t"], x.blocks, "\n")

        own_keys = distinct(*(x.keys for x in own))
        return max(self.fraction_trained([Units.of(x)], own_keys) for x in (as_lines, lambda: [Document(joined())]))

    def warn_if_trained_on(self, text: Corpus, model: str = "The model") -> None:
        if len(self.trained):
            fraction = self.fraction_trained(own := list(chunk_corpus(text).values()))
            if not text.stats.has_loss_mask:
                fraction = max(fraction, self.fraction_in_another_form(text.documents, own), self.fraction_copied(text))
            if fraction > CHANCE_OVERLAP:
                log.warning(f"{model} was trained on about {fraction:.0%} of {text.name}, so its scores are inflated.")


def file_keys(files: Iterable[Path]) -> np.ndarray:
    return np.array([int(disk.sha256(path)[:8], 16) for path in files], np.uint32)
