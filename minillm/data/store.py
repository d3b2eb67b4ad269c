"""The token store: a tokenized corpus on disk."""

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
from minillm.tokenization.chat_template import TRAINING_DATE, Template, is_learned, with_template
from minillm.tokenization.tokenizer import Tokenizer

FILES = "tokens", "extents", "mask"
EXTENT = struct.Struct("<6q")  # a DocumentIndex on disk
VERSION = 6  # increment this whenever the same text and tokenizer would produce different files


class DocumentIndex(NamedTuple):
    """A document's position in the store. A text is preceded by a start token, and a completion by its prompt."""

    begin: int
    body: int  # the index of the first token that counts toward the loss
    end: int
    bytes: int  # the size of the text that counts toward the loss
    words: int
    prompt_hash: int  # equal for examples that have the same prompt


class Encoded(NamedTuple):
    piece: Piece
    lead: list[int]  # a start token or a prompt, before a document's first piece
    body: np.ndarray
    bytes: int
    words: int
    mask: Sequence[bool] = ()  # the loss mask of a prompt-completion example or a chat


class TokenStore:
    """A tokenized corpus, stored as flat files.

    `tokens` holds the token ids, and `extents` holds a `DocumentIndex` for each document. `mask` holds the loss mask of
    prompt-completion examples and chats.
    """

    def __init__(self, folder: Path, tokenizer: Tokenizer, stats: CorpusStats, ends: bool, doubles_start: bool):
        """Set up a store in `folder`, without reading or writing any files.

        With `ends`, each document gets an end token as its last target. With `doubles_start`, a start token that is
        already at the beginning of a text is kept as a target, after the start token that is added.
        """
        self.ends, self.doubles_start = ends or stats.has_loss_mask, doubles_start
        self.folder, self.tokenizer, self.has_loss_mask = folder, tokenizer, stats.has_loss_mask
        self.has_pairs = stats.are_pairs
        self.sources = stats.documents  # the number of documents in each source
        self.template = Template(with_template(tokenizer), TRAINING_DATE) if stats.chats else None
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    @classmethod
    def cached(
        cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter, ends: bool = False, doubles_start: bool = False
    ) -> "TokenStore":
        """Return the cached store for this corpus and tokenizer. Build it if it is missing or incomplete."""
        chatting = (tokenizer.chat_template, tokenizer.roles) if corpus.stats.chats else None
        options = ends or tokenizer.samples, doubles_start
        key = repr((corpus.stats.digest, tokenizer.identity, tokenizer.separator, chatting, options, VERSION))
        stores = disk.cache_folder() / "tokens"
        store = cls(stores / hashlib.sha256(key.encode()).hexdigest()[:32], tokenizer, corpus.stats, *options)
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            stores.chmod(0o700)  # anyone who can read tokens can decode them
            with FileLock(store.folder / "lock"):
                if store._is_complete():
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
        # After an error the files may still be memory-mapped, and Windows cannot delete mapped files.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            store = cls(Path(folder), tokenizer, corpus.stats, ends, doubles_start)
            store._build(corpus, progress)
            yield store

    def _checksums(self) -> bytes:
        return " ".join(disk.sha256(self.folder / name) for name in FILES).encode()

    def _is_complete(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "finished").read_bytes() == self._checksums()
        return False

    def _build(self, corpus: Corpus, progress: Reporter) -> None:
        tokenizer, end, characters, latest = self.tokenizer, 0, 0, None
        # The model must see an end token between documents. Add one, unless `ends` or the next start token provides it.
        closing = [] if self.ends or tokenizer.start in tokenizer.ends else [tokenizer.end_of_text]
        with contextlib.ExitStack() as stack:
            tokens_file, extents_file, mask_file = (stack.enter_context(open(self.folder / x, "wb")) for x in FILES)
            for group in self._encode(corpus):
                for piece, lead, body, size, words, mask in group:
                    before = closing * bool(end and piece.first) + lead
                    # The previous document's end token also serves as this document's start token.
                    if self.ends and not self.has_loss_mask and lead == [latest]:
                        before = []
                    latest = body[-1] if len(body) else [latest, *before][-1]
                    end += len(before)
                    if piece.first:
                        begin, counted, all_bytes, all_words = end - len(lead), end, 0, 0
                    else:  # the document continues, so overwrite its entry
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
            sizes = tokenizer.measure(tokenizer.strip_after_end(text))
            return Encoded(piece, lead, body, *sizes, [False] * len(lead) + [True] * len(body))
        body = tokenizer.encode_array(text, before)
        if piece.first and self.drops_start(body):
            body = body[1:]
        if self.ends and piece.last and (len(body) or not piece.first):  # an empty document gets no end token
            body = tokenizer.ended(body)
        return Encoded(piece, [tokenizer.start] * piece.first, body, *tokenizer.measure(text))

    def drops_start(self, tokens: np.ndarray) -> bool:
        """Return whether to drop a start token at the beginning of a text, because the store adds its own."""
        return not self.doubles_start and self.tokenizer.has_start(tokens)

    def _encode(self, corpus: Corpus) -> Iterator[list[Encoded]]:
        """Yield groups of encoded pieces, in order. The tokenizers release the GIL, so threads can use every core."""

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
                if len(pending) > workers:  # limit how far reading runs ahead of encoding
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        yield encode(group)

    def __len__(self) -> int:
        return (self.folder / "tokens").stat().st_size // self.dtype.itemsize

    @property
    def extents(self) -> np.ndarray:
        """An array with one row for each document, whose columns are the fields of `DocumentIndex`."""
        return np.asarray(np.memmap(self.folder / "extents", "(6,)<i8", mode="r"))

    @property
    def lengths(self) -> np.ndarray:
        """The context length that each document needs. The last token is only a target, so it is not counted."""
        return self.extents[:, 2] - self.extents[:, 0] - 1

    def documents(self) -> Iterator[DocumentIndex]:
        return (DocumentIndex(*row.tolist()) for row in self.extents)

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the tokens at the given indices. An index past the end gives the last token."""
        return self._read("tokens", self.dtype, places, 1)[..., 0].astype(np.int32)

    def tokens(self, begins: np.ndarray | int, length: int) -> np.ndarray:
        return self.at(np.asarray(begins)[..., None] + np.arange(length))

    def span(self, begin: int, end: int) -> np.ndarray:
        return np.fromfile(self.folder / "tokens", self.dtype, end - begin, offset=begin * self.dtype.itemsize)

    def mask(self, begins: np.ndarray | int, length: int) -> np.ndarray:
        """Return the loss mask for `length` tokens from each index in `begins`. In plain text, it is all true."""
        return (
            self._read("mask", bool, begins, length)
            if self.has_loss_mask
            else np.ones((*np.shape(begins), length), bool)
        )

    def _read(self, name: str, dtype: np.dtype | type, begins: np.ndarray | int, length: int) -> np.ndarray:
        # Map the file on every call, so that pages that have been read do not accumulate in memory.
        values = np.memmap(self.folder / name, dtype, mode="r")
        return np.asarray(values).take(np.asarray(begins)[..., None] + np.arange(length), mode="clip")
