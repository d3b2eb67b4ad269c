"""A corpus's tokens on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
from filelock import FileLock

from minillm.errors import UsageError
from minillm.system import disk, hardware
from minillm.system.progress import Progress, Reporter, log
from minillm.text.corpus import Corpus, Piece
from minillm.text.files import BLOCK
from minillm.text.tokenizer import Tokenizer

VERSION = 2  # raise it when the same text and tokenizer would give other files


def cache_folder() -> Path:
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


class Extent(NamedTuple):
    """Where a document lies in the store. A text follows a start token, and a completion its prompt."""

    begin: int
    body: int  # its first token that counts
    end: int
    bytes: int  # of what counts
    words: int


class Encoded(NamedTuple):
    piece: Piece
    lead: list[int]  # a start token or a prompt, before a document's first piece
    body: np.ndarray
    bytes: int
    words: int


class TokenStore:
    """Two flat files: `tokens`, and `extents` with a row for each document."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, pairs: bool):
        self.folder, self.tokenizer, self.pairs = folder, tokenizer, pairs
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    @classmethod
    def cached(cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter) -> "TokenStore":
        """The store for this text and this tokenizer, built unless an earlier run left it whole."""
        key = hashlib.sha256(repr((corpus.survey.digest, tokenizer.identity, VERSION)).encode()).hexdigest()[:32]
        store = cls(cache_folder() / "tokens" / key, tokenizer, corpus.survey.pairs)
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot store tokens: {error}. Set MINILLM_CACHE to a folder you can write.") from None
        with FileLock(store.folder / "lock"):
            if store._whole():
                log.info(f"Reusing the tokens of {corpus.name}.")
            else:
                store._build(corpus, progress)
                (store.folder / "finished").write_bytes(store._checksums())
        return store

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter) -> Iterator["TokenStore"]:
        # After an error the files may still be mapped, and Windows then refuses to remove them.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            store = cls(Path(folder), tokenizer, corpus.survey.pairs)
            store._build(corpus, progress)
            yield store

    def _checksums(self) -> bytes:
        return " ".join(disk.sha256(self.folder / name) for name in ("tokens", "extents")).encode()

    def _whole(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "finished").read_bytes() == self._checksums()
        return False

    def _build(self, corpus: Corpus, progress: Reporter) -> None:
        (self.folder / "finished").unlink(missing_ok=True)
        tokenizer, length, characters = self.tokenizer, 0, 0
        # Unless the next document's start token is also an end, a model must be shown one.
        closing = [] if self.pairs or tokenizer.start in tokenizer.ends else [tokenizer.end_of_text]
        extents: list[Extent] = []
        with open(self.folder / "tokens", "wb") as tokens_file, open(self.folder / "extents", "wb") as extents_file:
            for group in self._encode(corpus):
                for piece, lead, body, size, words in group:
                    before = closing * bool(extents and piece.first) + lead
                    length += len(before)
                    if piece.first:
                        extents.append(Extent(length - len(lead), length, length, 0, 0))
                    length, last = length + len(body), extents[-1]
                    extents[-1] = Extent(last.begin, last.body, length, last.bytes + size, last.words + words)
                    tokens_file.write(np.array(before, self.dtype).tobytes() + body.astype(self.dtype).tobytes())
                    characters += piece.size
                extents_file.write(np.array(extents[:-1], "<i8").tobytes())  # the last may yet grow
                del extents[:-1]
                progress(Progress("Tokenizing", characters, corpus.survey.characters))
            extents_file.write(np.array(extents, "<i8").tobytes())

    def _encode_piece(self, piece: Piece, before: str) -> Encoded:
        tokenizer, prompt = self.tokenizer, piece.document.prompt
        try:
            if prompt is None:
                lead, body = [tokenizer.start] * piece.first, tokenizer.encode_array(piece.text, before)
            else:  # apart, so that the prompt has the tokens that `generate` will give it
                lead, body = tokenizer.encode_prompt(prompt), tokenizer.encode_array(piece.text, prompt)
                if not (len(body) and body[-1] in tokenizer.ends):
                    body = np.append(body, tokenizer.end_of_text)
        except UsageError as error:
            raise UsageError(f"{piece.document.source}: {error}") from None
        return Encoded(piece, lead, body, *tokenizer.measure(piece.text))

    def _encode(self, corpus: Corpus) -> Iterator[list[Encoded]]:
        """Groups of pieces, in order. The tokenizers release the GIL, so threads use every core."""

        def encode(group: list[tuple[Piece, str]]) -> list[Encoded]:
            return list(starmap(self._encode_piece, group))

        workers = hardware.cores()
        pending: deque[Future[list[Encoded]]] = deque()
        group, size, before = [], 0, ""
        with ThreadPoolExecutor(workers) as pool:
            for piece in corpus.pieces():
                group.append((piece, "" if piece.first else before))
                before = piece.text or before
                size += piece.size + 100  # an empty row takes memory too
                if size >= BLOCK:
                    pending.append(pool.submit(encode, group))
                    group, size = [], 0
                if len(pending) > workers:  # reading must not run ahead of encoding
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        yield encode(group)

    def __len__(self) -> int:
        return (self.folder / "tokens").stat().st_size // self.dtype.itemsize

    @property
    def extents(self) -> np.ndarray:
        """[documents, the fields of an Extent]"""
        return np.asarray(np.memmap(self.folder / "extents", "<i8", mode="r")).reshape(-1, len(Extent._fields))

    @property
    def lengths(self) -> np.ndarray:
        """The context that each document needs. Its last token is only a target."""
        return self.extents[:, 2] - self.extents[:, 0] - 1

    def documents(self) -> Iterator[Extent]:
        return (Extent(*row.tolist()) for row in self.extents)

    def tokens(self, begins: np.ndarray | int, length: int) -> np.ndarray:
        """`length` tokens from each of `begins`. Past the end, the last token repeats."""
        tokens = np.memmap(self.folder / "tokens", self.dtype, mode="r")  # mapped anew, so read pages do not pile up
        places = np.asarray(begins)[..., None] + np.arange(length)
        return np.asarray(tokens).take(places, mode="clip").astype(np.int32)
