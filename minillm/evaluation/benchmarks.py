"""A row of a task as a question: our own rows, and the standard benchmarks with lm-evaluation-harness's prompts."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from minillm.errors import UsageError, require
from minillm.text.files import ReadOptions, format_of
from minillm.text.rows import SHEETS, Record, read_rows, sheet_records, text_of


class Question(NamedTuple):
    pairs: list[tuple[str, str]]  # a context and a continuation for each choice, with the space that joins them
    lengths: list[int]  # of the choices, in characters
    answer: int | None  # None if there is one continuation and nothing to choose
    heading: str = ""  # stands before the shots


def _choice(context: str, choices: list[str], answer: int, heading: str = "") -> Question:
    return Question([(context, " " + choice) for choice in choices], list(map(len, choices)), answer, heading)


def _own(row: Record) -> Question:
    context = text_of(row, "context")
    kinds = [name for name in ("continuation", "choices") if row.fields.get(name) is not None]
    require(len(kinds) == 1, f'{row.place}: a row needs either "continuation", or "choices" and "answer".')
    if kinds == ["continuation"]:
        endings, answer = [text_of(row, "continuation")], None
    else:
        endings, given = _texts(row, row.fields["choices"]), row.fields.get("answer")
        answer = _index(row, "answer", len(endings))
        rivals = [ending.strip() for index, ending in enumerate(endings) if index != answer]
        if isinstance(given, str) and given.strip() in rivals:
            cause = f"the answer {given!r} could be choice {answer}, counting from 0, or the choice with that text"
            raise UsageError(f"{row.place}: {cause}. Give the right choice's place as a JSON number, without quotes.")
    joined = [not context or not ending or context[-1].isspace() or ending[0].isspace() for ending in endings]
    pairs = [(context, ending if close else " " + ending) for ending, close in zip(endings, joined, strict=True)]
    return Question(pairs, list(map(len, endings)), answer)


def _hellaswag(row: Record) -> Question:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{text_of(row, 'activity_label')}: {text_of(row, 'ctx_a')} {text_of(row, 'ctx_b').capitalize()}"
    endings = _texts(row, row.fields["endings"])
    return _choice(clean(context), list(map(clean, endings)), _index(row, "label", len(endings)))


def _arc(row: Record) -> Question:
    match row.fields["question"], row.fields.get("choices"):
        case {"stem": str(question), "choices": [*choices]}, _ if all(isinstance(x, dict) for x in choices):
            texts, labels = ([choice.get(name) for choice in choices] for name in ("text", "label"))
        case str(question), {"text": [*texts], "label": [*labels]} if len(texts) == len(labels):
            pass
        case _:
            raise UsageError(f'{row.place}: an ARC question needs "choices", each with a "text" and a "label".')
    key, labels = str(row.fields["answerKey"]), list(map(str, labels))
    require(key in labels, f'{row.place}: "answerKey" must be one of {labels}, not {key!r}.')
    return _choice(f"Question: {question}\nAnswer:", _texts(row, texts), labels.index(key))


def _mmlu(row: Record) -> Question:
    choices = _texts(row, row.fields["choices"]) if "choices" in row.fields else [text_of(row, x) for x in "ABCD"]
    require(len(choices) == 4, f"{row.place}: MMLU has four choices, not {len(choices)}. {OWN_FORMAT}")
    listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip("ABCD", choices, strict=True))
    subject = str(row.fields.get("subject") or "").replace("_", " ")
    heading = subject and f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    context = f"{text_of(row, 'question').strip()}\n{listed}Answer:"
    return _choice(context, list("ABCD"), _index(row, "answer", 4), heading)


def _piqa(row: Record) -> Question:
    solutions = [text_of(row, "sol1"), text_of(row, "sol2")]
    return _choice(f"Question: {text_of(row, 'goal')}\nAnswer:", solutions, _index(row, "label", 2))


def _winogrande(row: Record) -> Question:
    """Two contexts and one ending: each option fills the blank, and the words after it are scored."""
    before, blank, after = text_of(row, "sentence").partition("_")
    require(blank, f"{row.place}: the sentence has no _ for an option to fill.")
    pairs = [(before + text_of(row, option), " " + after.strip()) for option in ("option1", "option2")]
    return Question(pairs, [1, 1], _index(row, "answer", 2, first=1))


def _blimp(row: Record) -> Question:
    return _choice("", [text_of(row, "sentence_good"), text_of(row, "sentence_bad")], 0)


def _lambada(row: Record) -> Question:
    context, _, word = text_of(row, "text").rpartition(" ")
    return Question([(context, " " + word)], [len(word)], None)


class Layout(NamedTuple):
    name: str
    fields: tuple[str, ...]  # a file has this layout if its first row has them all
    label: str | None  # the field that a test split withholds
    ask: Callable[[Record], Question]

    def question(self, row: Record) -> Question:
        require(isinstance(row.fields, dict), f"{row.place}: the row is not an object. {OWN_FORMAT}")
        for name in self.fields:
            require(name in row.fields, f"{row.place}: no field {name!r}, which the first row has.")
        if self.label and row.fields.get(self.label) in (None, "", -1, "-1"):
            cause = "the row has no label, as in a test split whose answers are withheld"
            raise UsageError(f"{row.place}: {cause}. Use a split with labels, such as the validation split.")
        return self.ask(row)


LAYOUTS = [
    OWN := Layout("rows of a context and its endings", ("context",), None, _own),
    Layout("HellaSwag", ("activity_label", "ctx_a", "ctx_b", "endings"), "label", _hellaswag),
    Layout("ARC", ("question", "answerKey"), "answerKey", _arc),
    Layout("MMLU", ("question", "choices"), "answer", _mmlu),
    Layout("MMLU", ("question", "A", "B", "C", "D"), "answer", _mmlu),
    Layout("PIQA", ("goal", "sol1", "sol2"), "label", _piqa),
    Layout("WinoGrande", ("sentence", "option1", "option2"), "answer", _winogrande),
    Layout("BLiMP", ("sentence_good", "sentence_bad"), None, _blimp),
    LAMBADA := Layout("LAMBADA", ("text",), None, _lambada),
]
COLUMNS = sorted({"continuation", "label", "subject", "answer"}.union(*(layout.fields for layout in LAYOUTS)))
OWN_FORMAT = (
    'Write rows as {"context": "She opened the", "continuation": " door"} '
    'or {"context": "Ice is", "choices": ["hot", "cold"], "answer": 1}.'
)


def layout_of(row: Record) -> Layout:
    names = list(row.fields) if isinstance(row.fields, dict) else []
    layout = next((layout for layout in LAYOUTS if set(layout.fields) <= set(names)), None)
    if layout is None or (layout is LAMBADA and {"label", "answer", "choices", "continuation"} & set(names)):
        known = ", ".join(dict.fromkeys(layout.name for layout in LAYOUTS[1:]))
        raise UsageError(f"{row.place}: no field 'context', and {names} are not the fields of {known}. {OWN_FORMAT}")
    return layout


def task_rows(path: Path, reading: ReadOptions) -> Iterator[Record]:
    if format_of(path) not in SHEETS:
        yield from read_rows(path, reading, ())
        return
    _, first = next(sheet_records(path, reading), (0, []))
    if len(first) == 6 and first[5] in list("ABCD") and first[2:] != list("ABCD"):  # MMLU's own files have no header
        for line, cells in sheet_records(path, reading):
            require(len(cells) == 6, f"{path}, line {line}: MMLU has a question, four choices and a letter in a row.")
            yield Record(path, line, "line", dict(zip(["question", *"ABCD", "answer"], cells, strict=True)))
        return
    for row in read_rows(path, reading, COLUMNS):
        lists = {name: _unfolded(row.fields[name]) for name in ("choices", "endings") if name in row.fields}
        yield row._replace(fields=row.fields | lists)


def _unfolded(cell: str) -> Any:
    """A list, or ARC's two, in one cell: as JSON, or as Python and NumPy print them, with commas or without."""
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
    require(isinstance(choices, list | tuple) and choices[1:], f"{row.place}: the choices must list two texts or more.")
    return [text_of(row._replace(fields={"choices": choice}), "choices") for choice in choices]


def _index(row: Record, field: str, count: int, first: int = 0) -> int:
    """1, "1", 1.0 and "B" are all the second choice, where numbers start at 0."""
    given = row.fields.get(field)
    for index in range(count):
        if str(given).strip() in (f"{first + index}", f"{first + index}.0", chr(ord("A") + index)):
            return index
    allowed = f"a number from {first} to {first + count - 1}, or a choice's letter"
    raise UsageError(f'{row.place}: "{field}" must be {allowed}, not {given!r}.')
