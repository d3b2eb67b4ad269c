"""Converting the rows of a task file into questions.

A row is either in minillm's own format, or in that of a standard benchmark. Benchmarks get the same prompts as in
lm-evaluation-harness.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import regex

from minillm.data.documents import FORMS, document_of, form_of, has_missing_field, wanted_fields
from minillm.data.files import TABLES, ReadOptions, format_of, holds_rows
from minillm.data.rows import Record, read_rows, text_of
from minillm.data.tables import find_table, read_table
from minillm.data.turns import PREAMBLE
from minillm.errors import UsageError, require

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
# Writing systems that do not put spaces between words, and their full-width punctuation.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u3001-\u303f\u30fc\uff01-\uff60]"
)
# These fields change the meaning of a question, so it is an error if a row has one and its layout does not use it.
MUST_BE_USED = "question", "passage", "paragraph", "article", "option3", "sol3"


class Question(NamedTuple):
    pairs: list[tuple[str, str]]  # a context and a continuation for each choice, including any space between them
    lengths: list[int]  # the length of each choice, in characters
    answer: int | None  # the index of the correct choice, or None if there is only a continuation
    heading: str = ""  # the text that comes before the few-shot examples

    @property
    def solved(self) -> str:
        return "".join(self.pairs[self.answer or 0])


def _choice(context: str, choices: list[str], answer: int, heading: str = "") -> Question:
    return Question([(context, " " + choice) for choice in choices], list(map(len, choices)), answer, heading)


def _custom(row: Record) -> Question:
    context, choices = text_of(row, "context"), row.fields.get("choices")
    one_kind = (choices is None) != (row.fields.get("continuation") is None)
    require(one_kind, f'{row.place}: a row needs either "continuation", or "choices" and "answer".')
    if choices is None:
        endings, answer = [text_of(row, "continuation")], None
    else:
        endings = _texts(row, choices)
        answer = _index(row, "answer", len(endings), texts=endings)
    return Question([(context, ending) for ending in endings], list(map(len, endings)), answer)


def spaced(question: Question, unspaced: str) -> Question:
    """Insert a space between each context and its continuation, if there is no whitespace there yet.

    No space is inserted in a writing system that has no spaces, or after a character in `unspaced`. Those are the
    characters that were never followed by a space in the model's training data.
    """

    def joined(context: str, ending: str) -> str:
        meeting = context[-1:] + ending[:1]
        needs_space = re.match(r"\S\S", meeting) and meeting[0] not in unspaced and not _UNSPACED.search(meeting)
        return " " + ending if needs_space else ending

    return question._replace(pairs=[(context, joined(context, ending)) for context, ending in question.pairs])


def pair(row: Record, reading: ReadOptions) -> Question:
    document = document_of(row, form_of(row, reading), reading, any(map(row.fields.get, PREAMBLE)))
    require(document.kind == "a pair", f"{row.place} is {document.kind}, not a prompt and completion. Use eval.")
    return Question([(str(document.prompt), "".join(document.blocks))], [], None)


def _hellaswag(row: Record) -> Question:
    def clean(text: str) -> str:  # removes WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{text_of(row, 'activity_label')}: {text_of(row, 'ctx_a')} {text_of(row, 'ctx_b').capitalize()}"
    endings = _texts(row, row.fields.get("endings"))
    return _choice(clean(context), list(map(clean, endings)), _index(row, "label", len(endings)))


def _arc(row: Record) -> Question:
    match row.fields.get("question"), row.fields.get("choices"):
        case {"stem": str(question), "choices": [*choices]}, _ if all(isinstance(x, dict) for x in choices):
            texts, labels = ([choice.get(name) for choice in choices] for name in ("text", "label"))
        case str(question), {"text": [*texts], "label": [*labels]} if len(texts) == len(labels):
            pass
        case _:
            raise UsageError(f'{row.place}: an ARC question needs "choices", each with a "text" and a "label".')
    key, labels = str(row.fields.get("answerKey")), list(map(str, labels))
    require(key in labels, f'{row.place}: "answerKey" must be one of {labels}, not {key!r}. {WITHHELD}')
    return _choice(f"Question: {question}\nAnswer:", _texts(row, texts), labels.index(key))


def _mmlu(row: Record) -> Question:
    require("answer" in row.fields, f"{row.place}: the row has no answer. {WITHHELD}")
    lettered = [row.fields.get(letter) for letter in LETTERS if letter in "ABCD" or row.fields.get(letter)]
    choices = _texts(row, row.fields.get("choices", lettered))
    require(
        4 <= len(choices) <= 26, f"{row.place}: MMLU needs four choices or more, not {len(choices)}. {CUSTOM_FORMAT}"
    )
    letters = list(LETTERS[: len(choices)])
    listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip(letters, choices, strict=True))
    subject = str(row.fields.get("subject") or "").replace("_", " ")
    heading = subject and f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    context = f"{text_of(row, 'question').strip()}\n{listed}Answer:"
    texts = () if row.fields["answer"] in letters else choices  # a letter always means the choice with that label
    return _choice(context, letters, _index(row, "answer", len(letters), texts=texts), heading)


def _piqa(row: Record) -> Question:
    solutions = [text_of(row, "sol1"), text_of(row, "sol2")]
    return _choice(f"Question: {text_of(row, 'goal')}\nAnswer:", solutions, _index(row, "label", 2))


def _winogrande(row: Record) -> Question:
    """Build two contexts with the same continuation: each option fills the blank, and the words after it are scored."""
    before, blank, after = text_of(row, "sentence").partition("_")
    require(blank, f"{row.place}: the sentence has no _ for an option to fill.")
    pairs = [(before + text_of(row, option), " " + after.strip()) for option in ("option1", "option2")]
    return Question(pairs, [1, 1], _index(row, "answer", 2, first=1))


def _blimp(row: Record) -> Question:
    return _choice("", [text_of(row, "sentence_good"), text_of(row, "sentence_bad")], 0)


def _lambada(row: Record) -> Question:
    context, _, word = text_of(row, "text").rpartition(" ")
    return Question([(context, " " + word)], [], None)


class Layout(NamedTuple):
    name: str
    fields: tuple[str, ...]  # a file has this layout if its first row has all of these fields
    ask: Callable[[Record], Question]
    needs_every_field: bool = False  # skip a row if any of `fields` is empty, and not only if all are

    def question(self, row: Record) -> Question:
        for name in MUST_BE_USED:
            unread = name not in self.fields and row.fields.get(name)
            require(
                not unread,
                f"{row.place}: {name!r} would be ignored. Include it in the context or the choices. {CUSTOM_FORMAT}",
            )
        return self.ask(row)


CUSTOM = Layout("rows of a context and its endings", ("context",), _custom)
LAMBADA = Layout("LAMBADA", ("text",), _lambada)
LAYOUTS = [
    CUSTOM,
    Layout("HellaSwag", ("activity_label", "ctx_a", "ctx_b", "endings"), _hellaswag),
    Layout("ARC", ("question", "answerKey"), _arc),
    Layout("MMLU", ("question", "choices"), _mmlu),
    Layout("MMLU", ("question", *"ABCD"), _mmlu),
    Layout("PIQA", ("goal", "sol1", "sol2"), _piqa),
    Layout("WinoGrande", ("sentence", "option1", "option2"), _winogrande),
    Layout("BLiMP", ("sentence_good", "sentence_bad"), _blimp, needs_every_field=True),
    LAMBADA,
]
COLUMNS = sum(
    (x.fields for x in LAYOUTS), ("continuation", "label", "subject", "answer", "split", *LETTERS, *MUST_BE_USED)
)
WITHHELD = "If this is a test split whose answers are withheld, use the validation split."
CUSTOM_FORMAT = (
    'Write rows as {"prompt": "2+2=", "completion": "4"}, {"context": "She opened the", "continuation": " door"} '
    'or {"context": "Ice is", "choices": ["hot", "cold"], "answer": 1}.'
)


def is_pair(row: Record, reading: ReadOptions) -> bool:
    """Return whether `train` would read this row as a prompt-completion example."""
    has_form = any(form[1:] and row.fields.keys() >= set(form) for form in FORMS)
    return bool(reading.prompt_field) or (
        has_form and row.fields.keys().isdisjoint(["text", "choices", "continuation"])
    )


def has_no_text(row: Record, layout: Layout | None, reading: ReadOptions) -> bool:
    """Return whether a row is skipped because it has no text to score.

    `layout` is None for a prompt-completion example, which is skipped if either part is missing, as in training.
    """
    if not layout:
        return has_missing_field(row, form_of(row, reading))
    if layout is CUSTOM:
        endings = [row.fields[name] for name in ("continuation", "choices") if name in row.fields]
        return bool(endings) and all(ending is None for ending in endings)
    enough = all if layout.needs_every_field else any
    return row.fields.keys() >= set(layout.fields) and not enough(map(row.fields.get, layout.fields))


def columns(reading: ReadOptions) -> tuple[str, ...]:
    return COLUMNS + wanted_fields(reading)


def layout_of(row: Record) -> Layout:
    names = set(row.fields)
    has_label = names & {"label", "answer", "choices", "continuation"}  # a labeled `text` is not LAMBADA
    for layout in LAYOUTS:
        if names.issuperset(layout.fields) and not (layout is LAMBADA and has_label):
            return layout
    cause = f"no field 'context', and {list(row.fields)} are not the fields of a benchmark such as HellaSwag or MMLU"
    by_field = (
        "For prompts and completions in other fields, set --prompt-field and --text-field to a name or column number."
    )
    raise UsageError(f"{row.place}: {cause}. {CUSTOM_FORMAT} {by_field}")


def task_rows(path: Path, reading: ReadOptions) -> Iterator[Record]:
    remedy = "Use JSON Lines, CSV or Parquet. For a table without a header, add --prompt-field 1 --text-field 2"
    require(holds_rows(path, reading), f"{path} is not a task file. {remedy}")
    if format_of(path) not in TABLES or reading.numbered:
        yield from read_rows(path, reading, columns(reading))
        return
    table = find_table(path, reading)
    first = table.first_row
    if len(first) == 6 and first[5] in list("ABCD") and first[2:] != list("ABCD"):  # original MMLU has no header
        named = re.match(r"(\w+)_(dev|val|test)\.", path.name)  # the subject is in the file name
        for line, values in read_table(path, reading, table):
            require(len(values) == 6, f"{path}, line {line}: an MMLU row needs a question, four choices and a letter.")
            fields = dict(zip(["question", *"ABCD", "answer"], values, strict=True), subject=named and named[1])
            yield Record(path, line, "line", fields, fields.copy)
        return
    for row in read_rows(path, reading, columns(reading)):
        is_empty = not any(row.fields.values())  # the reader also blanks totals and repeated headers
        # An empty cell becomes an empty string. An empty continuation stays None, because there is nothing to score.
        cells = {name: cell or "" for name, cell in row.fields.items() if name != "continuation"}
        lists = {name: _parse_list(cells[name]) for name in ("choices", "endings") if name in cells}
        yield row if is_empty or is_pair(row, reading) else row._replace(fields=row.fields | cells | lists)


def _parse_list(cell: str) -> Any:
    """Parse a table cell that contains a list, or ARC's dictionary of two lists.

    The cell can be JSON, or the printed form of a Python list or NumPy array, with or without commas.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError):
        texts = list(map(ast.literal_eval, re.findall(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", cell)))
        if cell.startswith("["):
            return texts
        if cell.startswith("{") and (half := len(texts) // 2):
            return {texts[0]: texts[1:half], texts[half]: texts[half + 1 :]}
    return cell or None


def _texts(row: Record, choices: Any) -> list[str]:
    require(
        isinstance(choices, list | tuple) and choices[1:], f"{row.place}: the choices must list two or more strings."
    )
    return [text_of(row._replace(fields={"choices": choice}), "choices") for choice in choices]


def _index(row: Record, field: str, count: int, first: int = 0, texts: Iterable[str] = ()) -> int:
    """Return the index of the correct choice. With `first=0`, the values 1, "1", 1.0 and "B" all mean the second.

    A string that is also the text of a different choice is ambiguous, and raises an error.
    """
    given = row.fields.get(field)
    for index in range(count):
        if str(given).strip() in (f"{first + index}", f"{first + index}.0", chr(ord("A") + index)):
            rivals = [text.strip() for place, text in enumerate(texts) if place != index]
            cause = f"the answer {given!r} could be choice {index}, counting from 0, or the choice with that text"
            ambiguous = isinstance(given, str) and given.strip() in rivals
            require(not ambiguous, f"{row.place}: {cause}. Give its index as a JSON number, or use a letter.")
            return index
    allowed = f"a number from {first} to {first + count - 1}, or a choice's letter"
    raise UsageError(f'{row.place}: "{field}" must be {allowed}, not {given!r}. {WITHHELD}')
