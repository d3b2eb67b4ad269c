"""What a file's documents are: its whole text, one field of each row, or a prompt and its completion."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from minillm.errors import UsageError, require
from minillm.system.hub import fetch
from minillm.system.progress import log
from minillm.text.files import Reading, format_of, read_blocks, with_lf
from minillm.text.rows import ALWAYS_ROWS, MAYBE_ROWS, NotJSON, Row, pyarrow, read_rows, text_of

WIKITEXT = "wikitext-2:"


class Document(NamedTuple):
    blocks: Iterable[str]
    source: str = ""  # file:line
    id: object = None
    prompt: str | None = None  # of a pair, whose blocks are its completion


def _wanted(reading: Reading) -> list[str]:
    texts = [reading.text_field] if reading.text_field else ["text", "completion"]
    return [*texts, reading.prompt_field or "prompt"] if reading.prompt_field or not reading.text_field else texts


def _fields(row: Row, reading: Reading) -> tuple[str | None, str]:
    """The fields of a row's prompt, if it is a pair, and of its text."""
    names = row.fields if isinstance(row.fields, dict) else {}
    answers = not reading.text_field and "text" not in names and "completion" in names
    prompt = reading.prompt_field or ("prompt" if answers and "prompt" in names else None)
    text = reading.text_field or ("completion" if answers and prompt else "text")
    if not isinstance(names.get(text), str) and any(
        isinstance(names.get(n), list) for n in ("messages", "conversations")
    ):
        raise UsageError(f'{row.place} is a chat. Write each turn to learn as a row of "prompt" and "completion".')
    return prompt, text


def holds_rows(path: Path, reading: Reading) -> bool:
    """A CSV or JSON file without the text's field is plain text, unless the user named a field."""
    kind = format_of(path)
    if kind not in MAYBE_ROWS or reading.format_1:
        return kind in ALWAYS_ROWS
    named, text = reading.text_field or reading.prompt_field, reading.text_field or "text"
    try:
        top = list(islice(read_rows(path, reading, _wanted(reading)), 100 if kind == ".json" else 1))
    except NotJSON:
        if named or any(f'"{name}"' in next(read_blocks(path, reading)) for name in _wanted(reading)):
            raise
        log.info(f"{path} is not valid JSON, so it is read as plain text.")
        return False
    if not top or any(isinstance(row.fields, dict) and _fields(row, reading)[1] in row.fields for row in top):
        return True
    names = list(top[0].fields) if isinstance(top[0].fields, dict) else []
    lacking = f"{path} has no field {text!r}, only {names}" if names else f"{path} has no rows with fields"
    require(not named, f"{lacking}. Change --text-field, or leave that file out.")
    log.info(f"{lacking}, so it is read as plain text. --text-field chooses a field.")
    return False


def read_documents(path: Path, reading: Reading, rows: bool) -> Iterator[Document]:
    if not rows:
        yield Document(read_blocks(path, reading), f"{path}:1")
        return
    for row in read_rows(path, reading, _wanted(reading)):
        prompt_field, text_field = _fields(row, reading)
        text = with_lf(text_of(row, text_field, "--text-field"))
        prompt = with_lf(text_of(row, prompt_field, "--prompt-field")) if prompt_field else None
        yield Document([text], f"{path}:{row.number}", row.fields.get("id"), prompt)


def read_wikitext(split: str) -> Document:
    """WikiText-2 as one document, its rows joined by blank lines as in published perplexities."""
    require(split in ("train", "validation", "test"), f"{WIKITEXT}{split}: choose :train, :validation or :test.")
    pyarrow()
    name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    path = fetch("Salesforce/wikitext", name, repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
    if path is None:
        raise UsageError(f"The hub does not serve {name} of Salesforce/wikitext. Give --data a local copy.")
    rows = ("".join(document.blocks) for document in read_documents(path, Reading(), rows=True))
    return Document(["\n\n".join(rows)], WIKITEXT + split)
