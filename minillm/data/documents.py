"""Reading a file as documents: its whole text, one field of each row, prompt-completion examples, or chats."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.files import (
    COLUMNAR,
    JSON,
    WIKITEXT,
    ReadOptions,
    check_encoding,
    check_length,
    format_of,
    has_columns,
    holds_rows,
    is_code,
    lines_of,
    read_blocks,
    read_lines,
    with_lf,
)
from minillm.data.rows import BadJSON, Names, Record, read_rows, text_of
from minillm.data.splits import label_of_row, splits_of
from minillm.data.turns import PREAMBLE, is_turn_list, read_turns, with_preamble
from minillm.errors import UsageError, require
from minillm.system.hub import fetch
from minillm.system.progress import log
from minillm.tokenization.chat_template import Turn, is_learned

CHATS = "messages", "conversation", "conversations"
INPUT_FIELDS = "input", "context"  # optional fields that are appended to the prompt
Form = tuple[str, ...]  # a row's schema: the names of its prompt fields, if any, and then of its text field
FORMS: list[Form] = [
    ("text",),
    ("prompt", "completion"),
    ("instruction", "output"),  # Alpaca
    ("instruction", "response"),  # Dolly
    *((name,) for name in CHATS),
    ("prompt", "response"),
]
BY_NUMBER = "--text-field 1 for texts, or --prompt-field 1 --text-field 2 for prompts and completions"


class Document(NamedTuple):
    blocks: Iterable[str]  # the text; () for a placeholder row, which has no text or belongs to another split
    source: str = ""  # file:line
    fields: dict[str, Any] | None = None  # the fields of the document's row; None for a text file
    prompt: str | None = None  # set for a prompt-completion example; `blocks` is then the completion
    # Set for a chat. `blocks` then holds the answers that are trained on, and `prompt` holds all other turns.
    turns: list[Turn] | None = None
    given: Callable[[], Mapping[str, Any]] = dict  # returns the original row, with all of its fields
    form: Form = ("text",)

    def own_fields(self, with_text: bool) -> dict[str, Any]:
        left_out = [] if with_text else [name.casefold() for name in self.form]
        return {name: x for name, x in self.given().items() if str(name).strip().casefold() not in left_out}

    @property
    def kind(self) -> str:
        return "a chat" if self.turns else "plain text" if self.prompt is None else "a pair"

    @property
    def split(self) -> str | None:
        return label_of_row(self.fields) if self.fields else None


Documents = Callable[[], Iterable[Document]]  # each call reads the documents again from the start


def _forms(reading: ReadOptions) -> list[Form]:
    if reading.text_field:
        return [(*reading.prompt_field, reading.text_field)]
    return [(*(reading.prompt_field or form[:-1]), form[-1]) for form in FORMS]


def wanted_fields(reading: ReadOptions) -> Names:
    return tuple(chain(*_forms(reading), INPUT_FIELDS, PREAMBLE, ["tools", "split"]))


@cache
def _forms_in(reading: ReadOptions, *names: str) -> list[Form]:
    return [form for form in _forms(reading) if set(names).issuperset(form)]


def form_of(row: Record, reading: ReadOptions) -> Form:
    """Return the first form (schema) whose fields the row has, preferring one whose text field is not empty."""
    forms = _forms_in(reading, *row.fields)
    if not forms:
        missing = next(name for name in _forms(reading)[0] if name not in row.fields)
        raise UsageError(
            f"{row.place}: no field {missing!r}, only {list(row.fields)}. {_field_advice(row, missing, reading)}"
        )
    filled = [form for form in forms if row.fields[form[-1]] is not None] or forms
    for *_, name in filled[1:]:
        both = filled[0][-1] == "text" and name in CHATS and is_turn_list(row.fields[name])
        require(not both, f"{row.place} has both a text and a chat. Use --text-field text or --text-field {name}")
    return filled[0]


def _field_advice(row: Record, missing: str, reading: ReadOptions) -> str:
    """Return advice for a missing field. A CSV file's first row may be data, so its cells are never suggested."""
    if set(parts := missing.split(",")) <= row.fields.keys():
        return f"Separate several prompt fields with spaces: --prompt-field {shlex.join(parts)}"
    if reading.numbered:
        return "Choose one of those fields."
    if format_of(row.path) in (*JSON, *COLUMNAR, ""):
        prompt, text = (shlex.quote(str(name)) for name in ["NAME", "NAME", *row.fields][-2:])
        likely = next((name for name in row.fields if str(name).lower() in ("content", "body", "sentence")), text)
        pair = f"--prompt-field {prompt} --text-field {text}"
        return f"Select a text field (such as --text-field {likely}), or prompt and completion fields: {pair}"
    return (
        "If that line is a header, select columns by name with --text-field NAME and, optionally, --prompt-field NAME. "
        f"If it is a title, delete it. If it is data, select columns by number: {BY_NUMBER}"
    )


def has_missing_field(row: Record, form: Form) -> bool:
    return any(row.fields[name] is None for name in form)


def with_documents(files: list[Path], reading: ReadOptions) -> list[Path]:
    """Return the files, without any file of rows that has no recognized field.

    Such a file is kept if it is a split, or if no other file would remain. Reading it then raises a helpful error.
    """
    beside_code, skipped = any(map(is_code, files)), set()
    for file in {file for file in files if holds_rows(file, reading)}.difference(splits_of(files, reading)):
        # Next to source code, a single JSON object is a config file.
        fewest = 2 if beside_code and format_of(file) == ".json" else 1
        try:
            top = list(islice(read_rows(file, reading, wanted_fields(reading)), fewest))
        except BadJSON:
            if fewest == 1:
                raise
            top = []
        if len(top) < fewest or not _forms_in(reading, *top[0].fields):
            skipped.add(file)
    if len(skipped) in (0, len(files)) or reading.text_field:
        return files
    log.info(f"Skipped {len(skipped)} data or config files that contain no documents (such as {min(skipped)}).")
    return [file for file in files if file not in skipped]


def _prompt(row: Record, form: Form, reading: ReadOptions) -> str:
    """Return a row's prompt. Several prompt fields are joined with tabs.

    If the prompt is an instruction, or the row has an `input` or `context` field, each part ends with a blank line.
    """
    inputs = [name for name in INPUT_FIELDS if name in row.fields and name not in form]
    parts = ["\t".join(text_of(row, name) for name in form[:-1]), *(text_of(row, x) for x in inputs if row.fields[x])]
    gap = "\n\n" if inputs or (form[0] == "instruction" and not reading.prompt_field) else ""
    return with_lf("".join(part + gap for part in parts))


def document_of(row: Record, form: Form, reading: ReadOptions, pairs_are_chats: bool) -> Document:
    field = form[-1]
    origin = f"{row.path}:{row.number}", row.fields
    if is_turn_list(row.fields[field]) or (field in CHATS and not reading.text_field):
        turns = [turn for name in form for turn in read_turns(row, name)]
    else:
        text = with_lf(text_of(row, field))
        prompt = _prompt(row, form, reading) if form[1:] else None
        if prompt is None and row.is_from_table and reading.strips_invisible:
            text = text.rstrip()
        if prompt is None or not pairs_are_chats:
            return Document([text], *origin, prompt, None, row.given, form)
        turns = [{"role": "user", "content": prompt.removesuffix("\n\n")}, {"role": "assistant", "content": text}]
    require(not row.fields.get("tools"), f"{row.place}: 'tools' is not supported. Describe them in the system turn.")
    turns = with_preamble(row, turns)
    answers = [turn["content"] for turn in turns if is_learned(turn)]
    require(answers, f"{row.place}: the chat has no assistant turn to train on. Remove the row.")
    asked = "\n".join(turn["content"] for turn in turns if not is_learned(turn))
    return Document(["\n".join(answers)], *origin, asked, turns, row.given, form)


def row_documents(rows: Callable[[], Iterable[Record]], reading: ReadOptions) -> Documents:
    """Return one document for each row.

    A prompt-completion example cannot hold a system prompt or a history. If any row has one, all rows become chats.
    """
    has_pairs = any(form_of(row, reading)[1:] for row in islice(rows(), 1))
    pairs_are_chats = has_pairs and any(row.fields.get(name) for row in rows() for name in PREAMBLE)
    log_once = cache(log.info)

    def documents() -> Iterator[Document]:
        skipped = 0
        for row in rows():
            form = form_of(row, reading)
            if has_missing_field(row, form):
                skipped += 1
                yield Document((), f"{row.path}:{row.number}", row.fields, given=row.given)
            else:
                yield document_of(row, form, reading, pairs_are_chats)
        if skipped:
            log_once(f"Rows of {row.path} without data (empty, a final total or a repeated header): {skipped:,}.")

    return documents


def file_documents(path: Path, reading: ReadOptions) -> Documents:
    if str(path).startswith(WIKITEXT):
        whole: Documents = cache(partial(_wikitext, str(path).removeprefix(WIKITEXT)))
    else:
        check_encoding(path, reading)
        if holds_rows(path, reading):
            return row_documents(partial(read_rows, path, reading, wanted_fields(reading)), reading)
        whole = partial(_text_file, path, reading)
    return partial(_each_line, whole, path, reading) if reading.lines else whole


def _text_file(path: Path, reading: ReadOptions) -> list[Document]:
    return [Document(read_blocks(path, reading), f"{path}:1")]


def _each_line(whole: Documents, path: Path, reading: ReadOptions) -> Iterator[Document]:
    [document] = whole()
    for number, line in enumerate(lines_of(document.blocks, path), 1):
        if (text := line.rstrip(None if reading.strips_invisible else "\n")).strip():
            check_length(len(text), f"{path}, line {number}")
            yield Document([text], f"{path}:{number}", {"text": text}, given=partial(dict, text=text))


def read_prompts(path: Path, reading: ReadOptions) -> list[str]:
    """Return each line exactly as it is. A blank line is an empty prompt, except at the end of the file."""
    check_encoding(path, reading)
    prompts = [line.removesuffix("\n") for line in read_lines(path, reading)]
    while prompts and not prompts[-1].strip():
        prompts.pop()
    check_length(max(map(len, prompts), default=0), str(path))
    return prompts


def check_text_files(files: list[Path], reading: ReadOptions) -> None:
    """Detect a table or a list that is about to be read as prose. Prose has blank lines or long lines."""
    for file in [file for file in files[:3] if not (holds_rows(file, reading) or is_code(file))]:
        if has_columns(file, reading):
            message = f"{file} has columns. Select them by name or, if it has no header, by number: {BY_NUMBER}."
            is_text = format_of(file) == ".txt" or (reading.lines and format_of(file) != ".smi")
            require(is_text, f"{message} To read it as plain text instead, rename it to end in .txt.")
            return log.warning(f"{message} It is being read as plain text.")
        words = [len(line.split()) for line in next(read_blocks(file, reading)).strip().splitlines()[:1000]]
        if len(words) >= 20 and words.count(0) < len(words) / 50 and sum(words) <= 5 * len(words) and not reading.lines:
            return log.info(
                f"{file} looks like a list, but is read as one text. To make each line an example, add --lines."
            )


def _wikitext(split: str) -> list[Document]:
    """Return a WikiText-2 split as one document. Rows are joined with blank lines, as for published perplexities."""
    require(split in ("train", "validation", "test"), f"{WIKITEXT}{split}: choose :train, :validation or :test.")
    name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    path = fetch("Salesforce/wikitext", name, repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
    assert path, name
    rows = (row.fields["text"] for row in read_rows(path, ReadOptions(), ("text",)))
    return [Document([with_lf("\n\n".join(rows))], WIKITEXT + split)]
