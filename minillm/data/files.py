"""Finding input files, and reading their text one block at a time."""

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
MAX_ROW_SIZE = 2**24  # the maximum length, in characters, of a row or of text without a word break
WIKITEXT = "wikitext-2:"  # followed by a split name; this source is downloaded, and is not a local path
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
JSON = ".json", ".jsonl", ".ndjson"
TABLES = ".csv", ".tsv"
FASTA = ".fasta", ".fa", ".faa", ".fna"
Fields = str | int | Sequence[str | int] | None  # one or more names or column numbers
COLUMNAR = ".parquet", ".arrow"
_CODE = re.compile(r"\.(py|ipynb|sh|bat|[jt]sx?|c|cc|cpp|cu|h|rs|go|java|rb|r|lua|ya?ml|toml)")
_TOKEN_IDS = re.compile(r"(.*[-_.])?(train|val)[\d_]*\.(bin|npy)")  # as nanoGPT and llm.c name them
_STREAMS = {".xz": lzma.LZMADecompressor, ".bz2": bz2.BZ2Decompressor}
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a]")  # control characters: a tenth of compressed data, but very rare in text
_SAVE_AS_TEXT = "Save its text as a .txt or .csv file first."
_NOT_TEXT = {  # file types that are not text, identified by their first bytes
    b"%PDF-": f"a PDF document. {_SAVE_AS_TEXT}",
    b"{\\rtf": f"an RTF document. {_SAVE_AS_TEXT}",
    b"PK\x03\x04": f"an office document (Word, Excel or the like) or a zip archive. {_SAVE_AS_TEXT}",
    b"\xd0\xcf\x11\xe0": f"an office document (Word, Excel or the like). {_SAVE_AS_TEXT}",
    b"\x1f\x8b": "compressed with gzip. Rename it to end in .gz.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Rename it to end in .zst.",
    b"\xfd7zXZ": "compressed with xz. Rename it to end in .xz.",
}


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading files. `text_field` is stored as a string, and `prompt_field` as a tuple of strings."""

    text_field: Any = None
    prompt_field: Any = None
    encoding: str | None = None
    lines: bool = False  # each line of a text file is a document
    # Users cannot set the rules below. legacy/splits.py overrides them, to read files as an earlier release did.
    strips_invisible: ClassVar[bool] = True  # ignore trailing whitespace, and byte-order marks inside a file
    not_split_names: ClassVar[tuple[str, ...]] = ()  # words in a file name that do not count as the name of a split
    pools_labels: ClassVar[bool] = False  # validate on the rows labeled `valid_hard` as well as those labeled `valid`

    def __post_init__(self) -> None:
        prompts = [self.prompt_field] if isinstance(self.prompt_field, str | int) else self.prompt_field or ()
        object.__setattr__(self, "prompt_field", tuple(map(str, prompts)))
        object.__setattr__(self, "text_field", None if self.text_field is None else str(self.text_field))
        if numbers := [name for name in (*self.prompt_field, self.text_field or "") if name.isdecimal()]:
            is_valid = len(numbers) > len(self.prompt_field) and all(map(int, numbers))
            require(is_valid, "--text-field and --prompt-field must be all names, or all column numbers (from 1).")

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
    """Return whether a file is read as rows, and not as plain text.

    A file with an unrecognized extension is read as a table if fields are selected by column number, or if they are
    selected by name and the file has columns.
    """
    if format_of(path) in (*JSON, *TABLES, *COLUMNAR, *FASTA) or reading.numbered:
        return True
    return bool(reading.text_field) and has_columns(path, reading)


def has_columns(path: Path, reading: ReadOptions) -> bool:
    """Return whether a text file's first lines all have the same number of tabs, or a .smi file has a name column."""
    lines = [line for line in islice(read_lines(path, reading), 1000) if line.strip()] if path.is_file() else []
    if format_of(path) == ".smi":
        return any(line.split()[1:] for line in lines)
    tabs = {line.strip().count("\t") for line in lines}
    return len(lines) > 1 and len(tabs) == 1 and tabs != {0}


def is_code(path: Path) -> bool:
    return bool(_CODE.fullmatch(path.suffix))


def find_files(source: str, reading: ReadOptions, quiet: bool = False) -> list[Path]:
    """Return the file that `source` names or, for a folder, all text files below it in order of name."""
    path = Path(source).expanduser()
    if source.startswith(WIKITEXT):
        return [path]
    remedy = "Pass a text file or a folder. For strings in Python, use Corpus.from_texts(texts)."
    require(source and os.path.exists(path), f"{source[:200]!r} does not exist. {remedy}")
    if not path.is_dir():
        require(path.is_file(), f"{path} is a pipe or a device, but data must be read twice. Save it to a file first.")
        kind = _non_text_kind(path)
        require(not kind, f"{path} is {kind}")
        return [path]
    files: list[Path] = []
    skipped: dict[str, list[Path]] = {}
    visited = set()

    def search(folder: Path) -> None:
        visited.add(folder.resolve())  # links can form a loop
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):  # Windows ignores case in paths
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
        log.info(f"Skipped {sum(map(len, skipped.values()))} entries in {path}: {', '.join(kinds)}.")
    require(files, f"{path} contains no text files. Use another folder, or save its documents as text first.")
    return files


def _non_text_kind(path: Path) -> str | None:
    ids = f"{path} contains token ids, not text. Use the text that it was made from, such as input.txt."
    require(not _TOKEN_IDS.fullmatch(path.name), ids)
    start = next(_bytes(path), b"")
    if start[257:262] == b"ustar":
        return "a tar archive. Unpack it, and pass the folder."
    return next((kind for magic, kind in _NOT_TEXT.items() if start.startswith(magic)), None)


def _reason_to_skip(path: Path, reading: ReadOptions) -> str | None:
    try:
        if path.is_dir():  # the output of a run that is saved inside the data folder must not be read as data
            os.scandir(path).close()
            return "run folder" if (path / "run.json").exists() and (path / "metrics.jsonl").exists() else None
        if not path.is_file():
            return "unreadable"
        if format_of(path) in COLUMNAR:
            return None
        if _non_text_kind(path):
            return "binary"
        start = next(_decode(path, reading, "replace"), "")
    except OSError:
        return "unreadable"
    except UnicodeError:
        return None  # reading the file will raise a helpful error
    binary = "\0" in start or len(_CONTROLS.findall(start)) > max(1, len(start) / 50)
    return "empty" if not start else "binary" if binary else None


def _bytes(path: Path) -> Iterator[bytes]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix not in COMPRESSED or format_of(path) in COLUMNAR:
            yield from iter(lambda: file.read(BLOCK), b"")
            return
        try:
            require(file.peek(1), "the file is empty")
            if suffix in _STREAMS:
                yield from filter(None, _decompress_streams(file, _STREAMS[suffix]))
                return
            with xopen(file, "rb", threads=0, format=suffix[1:]) as unpacked:  # type: ignore[call-overload]
                yield from iter(lambda: unpacked.read(BLOCK), b"")
        except Exception as error:  # each compression library raises its own exception types
            raise UsageError(f"{path} is truncated or damaged ({error}). Download or compress it again.") from None


def _decompress_streams(file: io.BufferedReader, decompressor: Any) -> Iterator[bytes]:
    """Decompress all concatenated streams. Python's own readers stop silently at padding or damage between streams."""
    data = b""
    while data := data or file.read(BLOCK):
        if data := data.lstrip(b"\0"):
            yield (stream := decompressor()).decompress(data, BLOCK)
            while not stream.eof:
                require(file.peek(1) or not stream.needs_input, "unexpected end of file")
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
    """Decode a file one block at a time. A byte-order mark takes precedence over --encoding."""
    encoding = webencodings.Encoding("", _codec(reading))
    return webencodings.iter_decode(_bytes(path), encoding, errors)[0]


def check_encoding(path: Path, reading: ReadOptions) -> None:
    """Raise an error if --encoding would garble a UTF-8 file. Text in other encodings is almost never valid UTF-8."""
    if not _codec(reading).name.startswith("utf") and not next(_bytes(path), b"").startswith(codecs.BOM_UTF8):
        with contextlib.suppress(UnicodeDecodeError):
            is_ascii = list(map(str.isascii, codecs.iterdecode(_bytes(path), "utf-8")))
            require(all(is_ascii), f"{path} is UTF-8, so --encoding would garble it. Save all the files as UTF-8.")


def read_blocks(path: Path, reading: ReadOptions) -> Iterator[str]:
    """Yield a file's text in blocks, with CRLF and CR converted to LF.

    A byte-order mark is removed from the start of any line, because concatenated files have them there.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, previous = 1, "\n"
    remedy = "Save it as UTF-8, or set its encoding with --encoding (cp1252 and utf-16-le are common on Windows)."
    try:
        for block in map(newlines.decode, _decode(path, reading, "strict")):
            line += block.partition("\0")[0].count("\n")
            nul = f"{path}, line {line}: found a NUL character. Remove it, unless the file is UTF-16. {remedy}"
            require("\0" not in block, nul)
            if "\ufeff" in block and reading.strips_invisible:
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
    require(
        length <= MAX_ROW_SIZE, f"{place}: a row is longer than the limit of {MAX_ROW_SIZE:,} characters. Split it."
    )


def read_lines(path: Path, reading: ReadOptions) -> Iterator[str]:
    return lines_of(read_blocks(path, reading), path)


def lines_of(blocks: Iterable[str], path: Path) -> Iterator[str]:
    """Yield the lines of a text, including their line endings.

    A line may be 13 times as long as the longest allowed row, because JSON can use 12 characters to escape one.
    """
    buffer = ""
    for block in blocks:
        for part in io.StringIO(block):
            buffer += part
            if part.endswith("\n"):
                yield buffer
                buffer = ""
        check_length(len(buffer) // 13, str(path))
    yield buffer
