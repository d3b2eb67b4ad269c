"""What a file's documents are: its whole text, one field of each row, a prompt and its completion, or a chat."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from minillm.errors import UsageError, require
from minillm.system.hub import fetch
from minillm.system.progress import log
from minillm.text.chat import Turn, read_turns
from minillm.text.files import ReadOptions, format_of, read_blocks, with_lf
from minillm.text.rows import ALWAYS_ROWS, MAYBE_ROWS, NotJSON, Record, pyarrow, read_rows, text_of

WIKITEXT = "wikitext-2:"
PAIRS = {"completion": "prompt", "output": "instruction", "response": "instruction"}  # ours, Alpaca's and Dolly's
CHATS = "messages", "conversation", "conversations"
ASIDES = "input", "context"  # what an instruction is about


class Document(NamedTuple):
    blocks: Iterable[str]
    source: str = ""  # file:line
    id: object = None
    prompt: str | None = None  # of a pair, whose blocks are its completion
    turns: list[Turn] | None = None  # of a chat, which is a pair of all that is asked and all that is answered

    @property
    def kind(self) -> str:
        return "a chat" if self.turns else "plain text" if self.prompt is None else "a pair"


def _wanted(reading: ReadOptions) -> list[str]:
    texts = [reading.text_field] if reading.text_field else ["text", *PAIRS]
    if reading.prompt_field:
        return [*texts, reading.prompt_field, *ASIDES]
    return texts if reading.text_field else [*texts, *PAIRS.values(), *ASIDES, *CHATS]


def _fields(row: Record, reading: ReadOptions) -> tuple[str | None, str]:
    """The fields of a row's prompt, if it is a pair, and of its text."""
    names = row.fields if isinstance(row.fields, dict) else {}
    if not reading.text_field and "text" not in names:
        for answer, prompt in PAIRS.items():
            if answer in names and (reading.prompt_field or prompt in names):
                return reading.prompt_field or prompt, answer
    if not (reading.text_field or reading.prompt_field or isinstance(names.get("text"), str)):
        return None, next((name for name in CHATS if isinstance(names.get(name), list)), "text")
    return reading.prompt_field, reading.text_field or "text"


def _prompt(row: Record, field: str, reading: ReadOptions) -> str:
    prompt = text_of(row, field, "--prompt-field")
    if reading.prompt_field or field != "instruction":
        return prompt
    asides = (text_of(row, name) for name in ASIDES if row.fields.get(name))
    return "".join(f"{part}\n\n" for part in (prompt, *asides))


def holds_rows(path: Path, reading: ReadOptions) -> bool:
    """A CSV or JSON file without the text's field is plain text, unless the user named a field."""
    kind = format_of(path)
    if kind not in ALWAYS_ROWS + MAYBE_ROWS:
        return False
    named, text = reading.text_field or reading.prompt_field, reading.text_field or "text"
    try:
        top = list(islice(read_rows(path, reading, _wanted(reading)), 100 if kind == ".json" else 1))
    except NotJSON:
        start = next(read_blocks(path, reading))
        if (
            named
            or kind in ALWAYS_ROWS
            or any(f'"{name}"' in start for name in ("text", "completion", *PAIRS.values(), *CHATS))
        ):
            raise
        log.info(f"{path} is not valid JSON, so it is read as plain text.")
        return False
    for row in top:
        if isinstance(row.fields, dict) and _fields(row, reading)[1] in row.fields:
            _explain_prompt(row, reading)
            return True
    if not top or kind in ALWAYS_ROWS:
        return True
    names = list(top[0].fields) if isinstance(top[0].fields, dict) else []
    lacking = f"{path} has no field {text!r}, only {names}" if names else f"{path} has no rows with fields"
    require(not named, f"{lacking}. Change --text-field, or leave that file out.")
    log.info(f"{lacking}, so it is read as plain text. --text-field chooses a field.")
    return False


def _explain_prompt(row: Record, reading: ReadOptions) -> None:
    prompt, answer = _fields(row, reading)
    asides = [name for name in ASIDES if name in row.fields and name not in (prompt, answer)]
    if prompt == "instruction" and not reading.prompt_field:
        form = "".join(f"{{{name}}}\n\n" for name in (prompt, *asides))
        log.info(f"{row.path} holds pairs: the prompt is {form!r}, less any empty field, and {answer!r} answers it.")
    elif prompt and asides:
        log.warning(f"{row.path} has a field {asides[0]!r}, which goes unread: the prompt is {prompt!r} alone.")


def _chat(row: Record, fields: list[str]) -> Document:
    turns = [turn for field in fields for turn in read_turns(row, field)]
    answers = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    require(answers, f"{row.place}: the chat has no turn of the assistant, so nothing in it counts. Remove it.")
    asked = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    return Document(["\n".join(answers)], f"{row.path}:{row.number}", row.fields.get("id"), asked, turns)


def read_documents(path: Path, reading: ReadOptions, rows: bool) -> Iterator[Document]:
    if not rows:
        yield Document(read_blocks(path, reading), f"{path}:1")
        return
    for row in read_rows(path, reading, _wanted(reading)):
        prompt_field, text_field = _fields(row, reading)
        if isinstance(row.fields, dict) and isinstance(row.fields.get(text_field), list):
            yield _chat(row, [prompt_field, text_field] if prompt_field else [text_field])
            continue
        text = with_lf(text_of(row, text_field, "--text-field"))
        prompt = with_lf(_prompt(row, prompt_field, reading)) if prompt_field else None
        yield Document([text], f"{path}:{row.number}", row.fields.get("id"), prompt)


def read_wikitext(split: str) -> Document:
    """WikiText-2 as one document, its rows joined by blank lines as in published perplexities."""
    require(split in ("train", "validation", "test"), f"{WIKITEXT}{split}: choose :train, :validation or :test.")
    pyarrow()
    name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    path = fetch("Salesforce/wikitext", name, repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
    if path is None:
        raise UsageError(f"The hub does not serve {name} of Salesforce/wikitext. Give --data a local copy.")
    rows = ("".join(document.blocks) for document in read_documents(path, ReadOptions(), rows=True))
    return Document(["\n\n".join(rows)], WIKITEXT + split)
