"""The hold-out of a run of formats 1 to 4, which goes on as it began: the text's last tenth."""

import hashlib
from collections.abc import Iterator
from itertools import chain, compress, islice

import numpy as np

from minillm.data.corpus import Corpus
from minillm.data.documents import Document


def split_off_the_tail(text: Corpus, most: int) -> tuple[Corpus, Corpus]:
    """If a document would stand on both sides, every repeat in the corpus is dropped first."""
    sides, digests = _split(text, most), []
    for number, piece in enumerate(text.pieces()):
        if piece.first:
            digests.append(b"" if piece.text.strip() else b"%d" % number)  # a blank document is like no other
        digests[-1] = hashlib.sha256(digests[-1] + piece.encoded()).digest()
    # One document may lie across the cut, and then counts on both sides.
    trained, held = (side.stats.documents[text.name] for side in sides)
    if set(digests[trained:]).isdisjoint(digests[:trained]) and digests.index(digests[-held]) == len(digests) - held:
        return sides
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
