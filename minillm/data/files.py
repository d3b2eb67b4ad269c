"""Finding users' files, and reading their text a block at a time."""

import bz2
import codecs
import contextlib
import io
import lzma
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import webencodings
from xopen import xopen

from minillm.errors import UsageError, require
from minillm.system import disk
from minillm.system.progress import log

BLOCK = 2**18  # bytes read at once
LONGEST_RUN = 2**24  # characters that must be held at once: a row, or text with no break between words
WIKITEXT = "wikitext-2:"  # and a split: a source that is no file
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
JSON = ".json", ".jsonl", ".ndjson"
TABLES = ".csv", ".tsv"
FASTA = ".fasta", ".fa", ".faa", ".fna"
Fields = str | int | Sequence[str | int] | None  # one or more names or column numbers
COLUMNAR = ".parquet", ".arrow"
_CODE = re.compile(r"\.(py|ipynb|sh|bat|[jt]sx?|c|cc|cpp|cu|h|rs|go|java|rb|r|lua|ya?ml|toml)")
_TOKEN_IDS = re.compile(r"(.*[-_.])?(train|val)[\d_]*\.(bin|npy)")  # as nanoGPT and llm.c name them
_STREAMS = {".xz": lzma.LZMADecompressor, ".bz2": bz2.BZ2Decompressor}
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a]")  # a tenth of compressed data, and next to absent from text
_SAVE_AS_TEXT = "Save its text first, as .txt or .csv."
_NOT_TEXT = {  # by their first bytes
    b"%PDF-": f"a PDF document. {_SAVE_AS_TEXT}",
    b"{\\rtf": f"an RTF document. {_SAVE_AS_TEXT}",
    b"PK\x03\x04": f"an office document (Word, Excel or the like) or a zip archive. {_SAVE_AS_TEXT}",
    b"\xd0\xcf\x11\xe0": f"an office document (Word, Excel or the like). {_SAVE_AS_TEXT}",
    b"\x1f\x8b": "compressed with gzip. End its name in .gz.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. End its name in .zst.",
    b"\xfd7zXZ": "compressed with xz. End its name in .xz.",
}


@dataclass(frozen=True)
class ReadOptions:
    """How files are read. The fields are stored as strings, and `prompt_field` as a tuple of them."""

    text_field: Any = None
    prompt_field: Any = None
    encoding: str | None = None
    lines: bool = False  # each line of a text file is a document
    as_in_format_5: ClassVar[bool] = False  # see training/older_split.py

    def __post_init__(self) -> None:
        prompts = [self.prompt_field] if isinstance(self.prompt_field, str | int) else self.prompt_field or ()
        object.__setattr__(self, "prompt_field", tuple(map(str, prompts)))
        object.__setattr__(self, "text_field", None if self.text_field is None else str(self.text_field))
        if numbers := [name for name in (*self.prompt_field, self.text_field or "") if name.isdecimal()]:
            is_valid = len(numbers) > len(self.prompt_field) and all(map(int, numbers))
            require(is_valid, "Give --text-field and any --prompt-field all as names, or all as column numbers from 1.")

    @property
    def numbered(self) -> bool:
        """Whether the fields are column numbers. A table then has no header."""
        return str(self.text_field).isdecimal()


def format_of(path: Path) -> str:
    """Return `.csv` for both a.csv and a.CSV.gz."""
    if path.name.lower().endswith((".pq", ".parquet.gzip")):  # Parquet is compressed internally
        return ".parquet"
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def holds_rows(path: Path, reading: ReadOptions) -> bool:
    """A file with any other extension is a table if fields are chosen by number, or by name and it has columns."""
    if format_of(path) in (*JSON, *TABLES, *COLUMNAR, *FASTA) or reading.numbered:
        return True
    return bool(reading.text_field) and has_columns(path, reading)


def has_columns(path: Path, reading: ReadOptions) -> bool:
    """Whether the first lines of a text file all have the same number of tabs, or a .smi file has names."""
    lines = [line for line in islice(read_lines(path, reading), 1000) if line.strip()] if path.is_file() else []
    if format_of(path) == ".smi":
        return any(line.split()[1:] for line in lines)
    tabs = {line.strip().count("\t") for line in lines}
    return len(lines) > 1 and len(tabs) == 1 and tabs != {0}


def is_code(path: Path) -> bool:
    return bool(_CODE.fullmatch(path.suffix))


def find_files(source: str, reading: ReadOptions, quiet: bool = False) -> list[Path]:
    """A file itself, or the text files below a folder in order of name."""
    path = Path(source).expanduser()
    if source.startswith(WIKITEXT):
        return [path]
    remedy = "Give a file or a folder of text or, for strings in Python, Corpus.from_texts(texts)."
    require(source and os.path.exists(path), f"{source[:200]!r} does not exist. {remedy}")
    if not path.is_dir():
        require(path.is_file(), f"{path} is a pipe or a device, and data is read twice. Save it to a file first.")
        kind = _other_kind(path)
        require(not kind, f"{path} is {kind}")
        return [path]
    files: list[Path] = []
    skipped: dict[str, list[Path]] = {}
    visited = set()

    def search(folder: Path) -> None:
        visited.add(folder.resolve())  # links can form a loop
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):  # Windows sorts paths without case
            hidden = entry.name.startswith(".") or entry.name in disk.SYSTEM_FILES
            if reason := "hidden" if hidden else _reason_to_skip(entry, reading):
                skipped.setdefault(reason, []).append(entry)
            elif entry.is_file():
                files.append(entry)
            elif entry.resolve() not in visited:
                search(entry)

    search(path)
    if skipped and not quiet:
        kinds = (f"{len(paths)} {reason} (such as {paths[0].name})" for reason, paths in skipped.items())
        log.info(f"Skipped {sum(map(len, skipped.values()))} in {path}: {', '.join(kinds)}.")
    require(files, f"{path} holds no text files. Give a folder that does, or save its documents as text first.")
    return files


def _other_kind(path: Path) -> str | None:
    ids = f"{path} holds token ids, not text. Give the text that it was made from, such as input.txt."
    require(not _TOKEN_IDS.fullmatch(path.name), ids)
    start = next(_bytes(path), b"")
    if start[257:262] == b"ustar":
        return "a tar archive. Unpack it, and give the folder."
    return next((kind for magic, kind in _NOT_TEXT.items() if start.startswith(magic)), None)


def _reason_to_skip(path: Path, reading: ReadOptions) -> str | None:
    try:
        if path.is_dir():  # a run inside its own data folder must not become part of the data
            os.scandir(path).close()
            return "run folder" if (path / "run.json").exists() and (path / "metrics.jsonl").exists() else None
        if not path.is_file():
            return "unreadable"
        if format_of(path) in COLUMNAR:
            return None
        if _other_kind(path):
            return "binary"
        start = next(_decode(path, reading, "replace"), "")
    except OSError:
        return "unreadable"
    except UnicodeError:
        return None  # reading it will explain
    binary = "\0" in start or len(_CONTROLS.findall(start)) > max(1, len(start) / 50)
    return "empty" if not start else "binary" if binary else None


def _bytes(path: Path) -> Iterator[bytes]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix not in COMPRESSED or format_of(path) in COLUMNAR:
            yield from iter(lambda: file.read(BLOCK), b"")
            return
        try:
            require(file.peek(1), "it has no bytes")
            if suffix in _STREAMS:
                yield from filter(None, _every_stream(file, _STREAMS[suffix]))
                return
            with xopen(file, "rb", threads=0, format=suffix[1:]) as unpacked:  # type: ignore[call-overload]
                yield from iter(lambda: unpacked.read(BLOCK), b"")
        except Exception as error:  # each format's library has errors of its own
            raise UsageError(f"{path} is cut short or damaged ({error}). Download or compress it again.") from None


def _every_stream(file: io.BufferedReader, decompressor: Any) -> Iterator[bytes]:
    """Python's own readers stop in silence at padding or damage between two streams."""
    data = b""
    while data := data or file.read(BLOCK):
        if data := data.lstrip(b"\0"):
            yield (stream := decompressor()).decompress(data, BLOCK)
            while not stream.eof:
                require(file.peek(1) or not stream.needs_input, "it ends early")
                yield stream.decompress(file.read(BLOCK * stream.needs_input), BLOCK)
            data = stream.unused_data


def _codec(reading: ReadOptions) -> codecs.CodecInfo:
    encoding = reading.encoding or "utf-8"
    try:
        b"a".decode(encoding, "replace")
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown. Try utf-8, utf-16-le, cp1252 or latin-1.") from None
    return codecs.lookup(encoding)


def _decode(path: Path, reading: ReadOptions, errors: str) -> Iterator[str]:
    """A byte-order mark wins over --encoding."""
    encoding = webencodings.Encoding("", _codec(reading))
    return webencodings.iter_decode(_bytes(path), encoding, errors)[0]


def refuse_if_garbled(path: Path, reading: ReadOptions) -> None:
    """`--encoding` must not be applied to a file that is UTF-8. Other encodings are next to never valid as that."""
    if not _codec(reading).name.startswith("utf") and not next(_bytes(path), b"").startswith(codecs.BOM_UTF8):
        with contextlib.suppress(UnicodeDecodeError):
            is_ascii = list(map(str.isascii, codecs.iterdecode(_bytes(path), "utf-8")))
            require(all(is_ascii), f"{path} is UTF-8, which --encoding garbles. Save all the files as UTF-8.")


def read_blocks(path: Path, reading: ReadOptions) -> Iterator[str]:
    """Yield a file's text, with CRLF and CR as LF. Joined files have byte-order marks at the start of other lines."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, previous = 1, "\n"
    remedy = "Save it as UTF-8, or name its encoding with --encoding (cp1252 and utf-16-le are common on Windows)."
    try:
        for block in map(newlines.decode, _decode(path, reading, "strict")):
            line += block.partition("\0")[0].count("\n")
            nul = f"{path}, line {line}: a NUL character. Remove it, unless the file is UTF-16. {remedy}"
            require("\0" not in block, nul)
            if "\ufeff" in block and not reading.as_in_format_5:
                block = re.sub("\n\ufeff+", "\n", previous + block)[1:]
            previous = block[-1:] or previous
            yield block
    except UnicodeDecodeError as error:
        line += with_lf(error.object[: error.start].decode(error.encoding, "replace")).count("\n")
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}"
        raise UsageError(f"{path}, line {line}: {cause}. {remedy}") from None
    except UnicodeError as error:
        raise UsageError(f"{path}: {error}. {remedy}") from None
    yield newlines.decode("", final=True)


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_length(length: int, place: str) -> None:
    require(length <= LONGEST_RUN, f"{place}: a row may hold {LONGEST_RUN:,} characters. Split it.")


def read_lines(path: Path, reading: ReadOptions) -> Iterator[str]:
    return lines_of(read_blocks(path, reading), path)


def lines_of(blocks: Iterable[str], path: Path) -> Iterator[str]:
    """With their line ends. A line may be as long as the longest row with every character escaped twice over."""
    held = ""
    for block in blocks:
        for part in io.StringIO(block):
            held += part
            if part.endswith("\n"):
                yield held
                held = ""
        check_length(len(held) // 13, str(path))
    yield held
