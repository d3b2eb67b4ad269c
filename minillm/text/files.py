"""Finding users' files and reading documents from them, a block at a time."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import webencodings

from minillm.errors import UsageError, require
from minillm.hub import fetch
from minillm.progress import log

BLOCK = 2**18  # bytes read at once
LONGEST_RUN = 2**24  # characters that must be held at once: a row, or text with no break between words
JSON_LINES = (".jsonl", ".ndjson")
TABLES = (*JSON_LINES, ".parquet")
RUN_MARKER = "run.json"
WIKITEXT = "wikitext-2:"
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a]")  # a tenth of compressed data, and next to absent from text


def find_files(source: str | os.PathLike[str], encoding: str) -> list[Path]:
    """A file itself, or the text files below a folder in order of name."""
    path = Path(source).expanduser()
    require(str(source) and path.exists(), f"{str(source)!r} does not exist. Give a file or a folder of text.")
    if not path.is_dir():
        require(path.is_file(), f"{path} is a pipe or a device, and data is read twice. Save it to a file first.")
        require(_reason_to_skip(path, encoding) != "empty", f"{path} is empty. Give a file that holds text.")
        if path.suffix.lower() == ".json":
            log.info(f"{path} is read as plain text. If each line is a JSON row, name it .jsonl.")
        return [path]
    files: list[Path] = []
    skipped: dict[str, list[Path]] = {}
    visited = set()

    def search(folder: Path) -> None:
        visited.add(folder.resolve())  # links can form a loop
        for entry in sorted(folder.iterdir()):
            if reason := "hidden" if entry.name.startswith(".") else _reason_to_skip(entry, encoding):
                skipped.setdefault(reason, []).append(entry)
            elif entry.is_file():
                files.append(entry)
            elif entry.resolve() not in visited:
                search(entry)

    search(path)
    if skipped:
        kinds = (f"{len(paths)} {reason} (such as {paths[0].name})" for reason, paths in skipped.items())
        log.info(f"Skipped {sum(map(len, skipped.values()))} in {path}: {', '.join(kinds)}.")
    require(files, f"{path} holds no text files. Give a folder that does.")
    return files


def _reason_to_skip(path: Path, encoding: str) -> str | None:
    if path.is_dir():  # a run inside its own data folder must not become part of the data
        return "run folder" if (path / RUN_MARKER).exists() and (path / "metrics.jsonl").exists() else None
    if not path.is_file():
        return "unreadable"
    if path.suffix.lower() == ".parquet":
        return None
    try:
        start = next(_decode(path, encoding, "replace"), "")
    except PermissionError:
        return "unreadable"
    except UnicodeError:
        return None  # reading it will explain
    binary = "\0" in start or start.startswith("%PDF-") or len(_CONTROLS.findall(start)) > max(1, len(start) / 50)
    return "empty" if not start else "binary" if binary else None


def _decode(path: Path, encoding: str, errors: str) -> Iterator[str]:
    try:
        b"a".decode(encoding, "replace")
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown. Try utf-8, utf-16-le, cp1252 or latin-1.") from None
    with path.open("rb") as file:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        yield from webencodings.iter_decode(iter(lambda: file.read(BLOCK), b""), codec, errors)[0]


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """A file's text, with CRLF and CR as LF."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    remedy = "Save it as UTF-8, or name its encoding with --encoding (cp1252 and utf-16-le are common on Windows)."
    try:
        for block in map(newlines.decode, _decode(path, encoding, "strict")):
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise UsageError(
                    f"{path}, line {line}: a NUL character. Remove it, unless the file is UTF-16. {remedy}"
                )
            line += block.count("\n")
            yield block
    except UnicodeDecodeError as error:
        line += _with_lf(error.object[: error.start].decode(error.encoding, "replace")).count("\n")
        byte = error.object[error.start]
        raise UsageError(f"{path}, line {line}: byte 0x{byte:02x} is not valid {error.encoding}. {remedy}") from None
    except UnicodeError as error:
        raise UsageError(f"{path}: {error}. {remedy}") from None
    yield newlines.decode("", final=True)


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_documents(path: Path, text_field: str, encoding: str) -> Iterator[Iterable[str]]:
    """The documents of one file, each as blocks of text."""
    if path.suffix.lower() not in TABLES:
        yield read_blocks(path, encoding)
        return
    rows = _json_rows(path, encoding) if path.suffix.lower() in JSON_LINES else _parquet_rows(path, text_field)
    for place, row in rows:
        if not isinstance(row, dict):
            raise UsageError(f'{place}: the row is not an object. Write rows as {{"{text_field}": "..."}}.')
        if text_field not in row:
            raise UsageError(f"{place}: no field {text_field!r}. Choose one of {list(row)} with --text-field.")
        if not isinstance(text := row[text_field], str):
            raise UsageError(f"{place}: field {text_field!r} is not a string. Mend the row or change --text-field.")
        _check_row_length(len(text), place)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{place}: a \\u escape holds half a character. Mend or remove the row.") from None
        yield [_with_lf(text)]


def _check_row_length(length: int, place: str) -> None:
    if length > LONGEST_RUN:
        raise UsageError(f"{place}: a row may hold {LONGEST_RUN:,} characters. Split it, or save it as a text file.")


def _json_rows(path: Path, encoding: str) -> Iterator[tuple[str, object]]:
    def lines() -> Iterator[str]:
        rest, done = "", 0
        for block in read_blocks(path, encoding):
            *whole, rest = (rest + block).split("\n")
            done += len(whole)
            yield from whole
            _check_row_length(len(rest), f"{path}, line {done + 1}")
        yield rest

    for number, line in enumerate(lines(), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise UsageError(
                    f"{path}, line {number}: not valid JSON ({cause}). Each line must be one whole object."
                ) from None


def _pyarrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError("Parquet files need an extra: run `pip install '.[parquet]'` in the checkout.") from None
    return pyarrow


def _parquet_rows(path: Path, text_field: str) -> Iterator[tuple[str, object]]:
    pyarrow = _pyarrow()
    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [text_field] if text_field in file.schema_arrow.names else None
        rows = (row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Download or write it again.") from None


def read_wikitext(split: str) -> str:
    """WikiText-2 as one document, its rows joined by blank lines as in published perplexities."""
    require(split in ("train", "validation", "test"), f"{WIKITEXT}{split}: choose :train, :validation or :test.")
    _pyarrow()
    name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    path = fetch("Salesforce/wikitext", name, repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
    if path is None:
        raise UsageError(f"The hub does not serve {name} of Salesforce/wikitext. Give --data a local copy.")
    return "\n\n".join("".join(row) for row in read_documents(path, "text", "utf-8"))
