"""A corpus's tokens on disk."""

import contextlib
import hashlib
import os
import struct
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from minillm.data.corpus import Corpus, CorpusStats, Piece
from minillm.data.files import BLOCK
from minillm.errors import UsageError
from minillm.system import disk, hardware
from minillm.system.progress import Progress, Reporter, log
from minillm.tokenization.chat_template import TRAINING_DAY, Template, is_learned, with_template
from minillm.tokenization.tokenizer import Tokenizer

FILES = "tokens", "extents", "mask"
EXTENT = struct.Struct("<6q")  # a DocumentIndex on disk
VERSION = 6  # raise it when the same text and tokenizer would give other files


class DocumentIndex(NamedTuple):
    """Where a document lies in the store. A text follows a start token, and a completion its prompt."""

    begin: int
    body: int  # its first token that counts
    end: int
    bytes: int  # of the text that counts
    words: int
    prompt_hash: int  # equal for examples that have the same prompt


class Encoded(NamedTuple):
    piece: Piece
    lead: list[int]  # a start token or a prompt, before a document's first piece
    body: np.ndarray
    bytes: int
    words: int
    mask: Sequence[bool] = ()  # which tokens of a pair or a chat count


class TokenStore:
    """Flat files: `tokens`, `extents` with a row for each document, and for pairs and chats a loss `mask`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, stats: CorpusStats, ends: bool, doubles_start: bool):
        """With `ends`, each text's end is one of its targets. With `doubles_start`, so is a start token typed first."""
        self.ends, self.doubles_start = ends or stats.has_loss_mask, doubles_start
        self.folder, self.tokenizer, self.has_loss_mask = folder, tokenizer, stats.has_loss_mask
        self.has_pairs = stats.are_pairs
        self.sources = stats.documents  # how many documents each has
        self.template = Template(with_template(tokenizer), TRAINING_DAY) if stats.chats else None
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    @classmethod
    def cached(
        cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter, ends: bool = False, doubles_start: bool = False
    ) -> "TokenStore":
        """The store for this text and this tokenizer, built unless an earlier run left it whole."""
        chatting = (tokenizer.chat_template, tokenizer.roles) if corpus.stats.chats else None
        options = ends or tokenizer.samples, doubles_start
        key = repr((corpus.stats.digest, tokenizer.identity, tokenizer.separator, chatting, options, VERSION))
        stores = disk.cache_folder() / "tokens"
        store = cls(stores / hashlib.sha256(key.encode()).hexdigest()[:32], tokenizer, corpus.stats, *options)
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            stores.chmod(0o700)  # anyone who can read tokens can decode them
            with FileLock(store.folder / "lock"):
                if store._whole():
                    log.info(f"Reusing the tokens of {corpus.name}.")
                else:
                    store._build(corpus, progress)
                    (store.folder / "finished").write_bytes(store._checksums())
        except OSError as error:
            raise UsageError(f"Cannot store tokens in {stores}: {error}. Set MINILLM_CACHE to a new folder.") from None
        return store

    @classmethod
    @contextlib.contextmanager
    def temporary(
        cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter, ends: bool = False, doubles_start: bool = False
    ) -> Iterator["TokenStore"]:
        # After an error the files may still be mapped, and Windows then refuses to remove them.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            store = cls(Path(folder), tokenizer, corpus.stats, ends, doubles_start)
            store._build(corpus, progress)
            yield store

    def _checksums(self) -> bytes:
        return " ".join(disk.sha256(self.folder / name) for name in FILES).encode()

    def _whole(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "finished").read_bytes() == self._checksums()
        return False

    def _build(self, corpus: Corpus, progress: Reporter) -> None:
        tokenizer, end, characters, latest = self.tokenizer, 0, 0, None
        # Unless the next document's start token is also an end, a model must be shown one.
        closing = [] if self.ends or tokenizer.start in tokenizer.ends else [tokenizer.end_of_text]
        with contextlib.ExitStack() as stack:
            tokens_file, extents_file, mask_file = (stack.enter_context(open(self.folder / x, "wb")) for x in FILES)
            for group in self._encode(corpus):
                for piece, lead, body, size, words, mask in group:
                    before = closing * bool(end and piece.first) + lead
                    if self.ends and not self.has_loss_mask and lead == [latest]:  # one end is the next start
                        before = []
                    latest = body[-1] if len(body) else [latest, *before][-1]
                    end += len(before)
                    if piece.first:
                        begin, counted, all_bytes, all_words = end - len(lead), end, 0, 0
                    else:  # the document's row is written again
                        extents_file.seek(-EXTENT.size, os.SEEK_CUR)
                    end += len(body)
                    all_bytes += size
                    all_words += words
                    extents_file.write(
                        EXTENT.pack(begin, counted, end, all_bytes, all_words, zlib.crc32(repr(lead).encode()))
                    )
                    tokens_file.write(np.append(before, body).astype(self.dtype).data)
                    mask_file.write(bytes(mask))
                    characters += piece.size
                progress(Progress("Tokenizing", characters, corpus.stats.characters))

    def _encode_piece(self, piece: Piece, before: str) -> Encoded:
        tokenizer, text, prompt = self.tokenizer, piece.text, piece.document.prompt
        if self.template and (turns := piece.document.turns):
            tokens, mask = self.template.encode_chat(turns)
            first = mask.index(True)
            size = sum(len(turn["content"].encode()) for turn in filter(is_learned, turns))
            return Encoded(piece, tokens[:first], np.array(tokens[first:]), size, len(text.split()), mask)
        if prompt is not None:
            lead, body = tokenizer.encode_pair(prompt, text)
            sizes = tokenizer.measure(tokenizer.up_to_its_end(text))
            return Encoded(piece, lead, body, *sizes, [False] * len(lead) + [True] * len(body))
        body = tokenizer.encode_array(text, before)
        if piece.first and self.drops_first(body):
            body = body[1:]
        if self.ends and piece.last and (len(body) or not piece.first):  # an empty document has no end either
            body = tokenizer.ended(body)
        return Encoded(piece, [tokenizer.start] * piece.first, body, *tokenizer.measure(text))

    def drops_first(self, tokens: np.ndarray) -> bool:
        """A start token that a text begins with stands for the one that every text gets."""
        return not self.doubles_start and self.tokenizer.has_start(tokens)

    def _encode(self, corpus: Corpus) -> Iterator[list[Encoded]]:
        """Groups of pieces, in order. The tokenizers release the GIL, so threads use every core."""

        def encode(group: list[tuple[Piece, str]]) -> list[Encoded]:
            encoded = []
            for piece, before in group:
                try:
                    encoded.append(self._encode_piece(piece, before))
                except UsageError as error:
                    raise UsageError(f"{piece.document.source}: {error}") from None
            return encoded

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
        """[documents, the fields of a DocumentIndex]"""
        return np.asarray(np.memmap(self.folder / "extents", "(6,)<i8", mode="r"))

    @property
    def lengths(self) -> np.ndarray:
        """The context that each document needs. Its last token is only a target."""
        return self.extents[:, 2] - self.extents[:, 0] - 1

    def documents(self) -> Iterator[DocumentIndex]:
        return (DocumentIndex(*row.tolist()) for row in self.extents)

    def at(self, places: np.ndarray) -> np.ndarray:
        """Past the end, the last token repeats."""
        return self._read("tokens", self.dtype, places, 1)[..., 0].astype(np.int32)

    def tokens(self, begins: np.ndarray | int, length: int) -> np.ndarray:
        return self.at(np.asarray(begins)[..., None] + np.arange(length))

    def span(self, begin: int, end: int) -> np.ndarray:
        return np.fromfile(self.folder / "tokens", self.dtype, end - begin, offset=begin * self.dtype.itemsize)

    def mask(self, begins: np.ndarray | int, length: int) -> np.ndarray:
        """Which of those tokens count as targets. In plain text all do."""
        return (
            self._read("mask", bool, begins, length)
            if self.has_loss_mask
            else np.ones((*np.shape(begins), length), bool)
        )

    def _read(self, name: str, dtype: np.dtype | type, begins: np.ndarray | int, length: int) -> np.ndarray:
        values = np.memmap(self.folder / name, dtype, mode="r")  # mapped anew, so read pages do not pile up
        return np.asarray(values).take(np.asarray(begins)[..., None] + np.arange(length), mode="clip")
