"""The validation splits of earlier releases, which are needed to resume their unfinished runs.

Format 5 grouped examples only by prompt, and removed only identical chunks. Formats 1 to 4 held out the last tenth.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from itertools import chain, compress, islice

import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.data.chunks import BLANK, Units, among, chunk_corpus, distinct, only
from minillm.data.corpus import Corpus
from minillm.data.documents import Document, Documents
from minillm.data.files import ReadOptions
from minillm.data.hold_out import HOLD_OUT, keys_of
from minillm.data.seen import Seen
from minillm.errors import UsageError, require
from minillm.storage import runs
from minillm.training.config import TrainConfig
from minillm.training.validation_split import Texts, TrainValSplit


class OlderReading(ReadOptions):
    """Read files as format 5 did."""

    strips_invisible = False
    not_split_names = "trn", "tst"
    pools_labels = True


class OlderTexts(Texts):
    reading_class = OlderReading

    def chunk_corpus(self, text: Corpus) -> dict[str, Units]:
        return {name: Units(*x[:4], keys=x.prompt_keys) for name, x in chunk_corpus(text).items()}

    def check(self, sources: dict[str, Units], seen: Seen) -> None:
        """Skip the overlap checks, because the run has already started."""

    def without_overlap(
        self, text: Corpus, units: dict[str, Units], held_out: list[Corpus], held_keys: np.ndarray
    ) -> dict[str, Documents]:
        copies = distinct(*(x.digests[x.digests != BLANK] for split in held_out for x in chunk_corpus(split).values()))
        removed = {name: among(x.keys, held_keys) | among(x.digests, copies) for name, x in units.items()}
        return {name: only(text.sources[name], x.sizes, x.firsts, ~removed[name]) for name, x in units.items()}

    def with_a_tail(self, most: int) -> TrainValSplit:
        """Hold out at most this many characters from the end of the text."""
        text, units = self.usable
        train, val = (text, self.val) if self.val.sources else split_off_the_tail(text, most)
        return TrainValSplit(
            train, val, Seen().after(units.values(), keys_of(self.chunk_corpus(val).values())), tail=most
        )


def split_of_older_base(
    asked: TrainConfig, texts: Texts, base: Checkpoint | None, most: int | None
) -> TrainValSplit | None:
    """Recreate the split of a base model in formats 1 to 4, if a split is needed. Return None for any other model.

    Such a model records only one hash of all its training text, so the text must be identical.
    """
    if not (base and base.folder and base.folder.is_dir()) or len(base._seen.trained) or asked.drafts_only:
        return None
    training = runs.read_header(base.folder)["training"]
    if not (training and texts.needing_validation()):
        return None
    texts, tail, digest = OlderTexts(asked), training["tail"] or HOLD_OUT, training["settings"]["data"]
    with contextlib.suppress(UsageError):
        if texts.with_a_tail(tail).train.stats.digest == digest:
            return texts.with_a_tail(min(tail, most or HOLD_OUT))
    name = texts.text.name
    require(digest != texts.text.stats.digest, f"--init's model was trained on all of {name}. Give --val-data.")
    raise UsageError(
        f"--init's model is from a release that did not record which text it was trained on, so {name} "
        "cannot be split safely. Give --val-data."
    )


def split_off_the_tail(text: Corpus, most: int) -> tuple[Corpus, Corpus]:
    """Hold out the end of the text. If a document would occur in both parts, deduplicate the corpus first."""
    parts, digests = _split(text, most), []
    for number, piece in enumerate(text.pieces()):
        if piece.first:
            digests.append(b"" if piece.text.strip() else b"%d" % number)  # never treat blank documents as duplicates
        digests[-1] = hashlib.sha256(digests[-1] + piece.encoded()).digest()
    # One document may span the split point, and is then counted in both parts.
    trained, held = (side.stats.documents[text.name] for side in parts)
    if set(digests[trained:]).isdisjoint(digests[:trained]) and digests.index(digests[-held]) == len(digests) - held:
        return parts
    is_first = np.isin(range(len(digests)), np.unique(digests, return_index=True)[1])
    return _split(Corpus(text.name, {text.name: lambda: compress(text.documents(), is_first)}), most)


def _split(text: Corpus, most: int) -> tuple[Corpus, Corpus]:
    total, count = text.stats.characters, sum(text.stats.documents.values())

    def part(begin: int, end: int) -> Corpus:
        def documents() -> Iterator[Document]:
            return islice(text.documents(), begin, end) if text.stats.has_loss_mask else _between(text, begin, end)

        return Corpus(text.name, {text.name: documents}, text.files)

    if text.stats.has_loss_mask:
        cut = count - max(1, min(count // 10, count * most // total))
        return part(0, cut), part(cut, count)
    cut = total - min(total // 10, most)
    return part(0, cut), part(cut, total)


def _between(text: Corpus, begin: int, end: int) -> Iterator[Document]:
    offset = 0

    def blocks(document: Document) -> Iterator[str]:
        nonlocal offset
        for block in document.blocks:
            if offset < end and (offset >= begin or offset + len(block) > begin):
                yield block[max(0, begin - offset) : end - offset]
            offset += len(block)

    for document in text.documents():
        if first := list(islice(rest := blocks(document), 1)):
            yield document._replace(blocks=chain(first, rest))
