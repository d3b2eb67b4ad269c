"""A corpus's tokens on disk, and the training batches drawn from them."""

import functools
import hashlib
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from minillm.errors import UsageError
from minillm.progress import Progress, Reporter, log
from minillm.text.corpus import Corpus, Piece
from minillm.text.files import BLOCK
from minillm.text.tokenizer import Tokenizer


def cache_folder() -> Path:
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


class TokenStore:
    """Two flat files: `tokens`, each document after an end-of-text token, and `starts`, where each document begins."""

    def __init__(self, folder: Path, tokenizer: Tokenizer):
        self.folder, self.tokenizer = folder, tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    @classmethod
    def cached(cls, corpus: Corpus, tokenizer: Tokenizer, progress: Reporter) -> "TokenStore":
        """The store for this text and this tokenizer, built unless an earlier run left it."""
        key = hashlib.sha256(repr((corpus.survey.digest, tokenizer.pieces)).encode()).hexdigest()[:32]
        store = cls(cache_folder() / "tokens" / key, tokenizer)
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot store tokens: {error}. Set MINILLM_CACHE to a folder you can write.") from None
        with FileLock(store.folder / "lock"):
            if store.finished():
                log.info(f"Reusing the tokens of {corpus.name}.")
            else:
                store.build(corpus, progress)
        return store

    def _sizes(self) -> str:
        return " ".join(str((self.folder / name).stat().st_size) for name in ("tokens", "starts"))

    def finished(self) -> bool:
        try:
            return (self.folder / "finished").read_text() == self._sizes()
        except FileNotFoundError:
            return False

    def build(self, corpus: Corpus, progress: Reporter) -> None:
        (self.folder / "finished").unlink(missing_ok=True)
        end_of_text = np.array(self.tokenizer.end_of_text, self.dtype).tobytes()
        characters = 0
        with open(self.folder / "tokens", "wb") as tokens, open(self.folder / "starts", "wb") as starts:
            for group, encoded in self._encode(corpus):
                for piece, ids in zip(group, encoded, strict=True):
                    if piece.first:
                        starts.write((tokens.tell() // self.dtype.itemsize).to_bytes(8, "little"))
                        tokens.write(end_of_text)
                    tokens.write(ids.astype(self.dtype).tobytes())
                    characters += len(piece.text)
                progress(Progress("Tokenizing", characters, corpus.survey.characters))
            starts.write((tokens.tell() // self.dtype.itemsize).to_bytes(8, "little"))
            for file in tokens, starts:
                file.flush()
                os.fsync(file.fileno())
        (self.folder / "finished").write_text(self._sizes())

    def _encode(self, corpus: Corpus) -> Iterator[tuple[list[Piece], list[np.ndarray]]]:
        """Groups of pieces and their ids, in order. tiktoken releases the GIL, so threads use every core."""

        def encode(group: list[Piece]) -> tuple[list[Piece], list[np.ndarray]]:
            return group, [self.tokenizer.encode_array(piece.text) for piece in group]

        workers = os.cpu_count() or 1
        pending: deque[Future] = deque()
        group, size = [], 0
        with ThreadPoolExecutor(workers) as pool:
            for piece in corpus.pieces():
                group.append(piece)
                size += len(piece.text) + 100  # an empty row takes memory too
                if size >= BLOCK:
                    pending.append(pool.submit(encode, group))
                    group, size = [], 0
                if len(pending) > workers:  # reading must not run ahead of encoding
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        yield encode(group)

    def __len__(self) -> int:
        return (self.folder / "tokens").stat().st_size // self.dtype.itemsize

    def documents(self) -> Iterator[tuple[int, int]]:
        """Each document's begin and end, its leading end-of-text included."""
        return pairwise(map(int, np.memmap(self.folder / "starts", "<i8", mode="r")))

    def read(self, begins: np.ndarray, length: int) -> np.ndarray:
        """`length` tokens from each of `begins`. Past the end, the last token repeats."""
        tokens = np.memmap(self.folder / "tokens", self.dtype, mode="r")  # mapped anew, so read pages do not pile up
        return np.asarray(tokens).take(begins[..., None] + np.arange(length), mode="clip").astype(np.int32)

    def sequences(self, numbers: np.ndarray, context: int, seed: int) -> np.ndarray:
        """Training sequences by their number in the run, so that resuming needs no state.

        Each epoch cuts the tokens into windows from a random offset and visits every window once, by a stride that
        shares no factor with their count: a shuffle that takes no memory.
        """
        windows = max(1, len(self) // context - 1)
        begins = []
        for epoch, index in (divmod(int(number), windows) for number in numbers.flat):
            offset, first, stride = _shuffle(seed, epoch, windows, len(self) - windows * context)
            begins.append(offset + (first + index * stride) % windows * context)
        return self.read(np.reshape(begins, numbers.shape), context + 1)


@functools.lru_cache(64)
def _shuffle(seed: int, epoch: int, windows: int, spare: int) -> tuple[int, int, int]:
    rng = np.random.default_rng([seed, epoch])
    near = round(windows * rng.uniform(0.37, 0.39))  # near the golden section, so that a batch spreads over the text
    stride = next(stride for stride in count(near) if math.gcd(stride, windows) == 1)
    return int(rng.integers(spare)), int(rng.integers(windows)), stride
