"""Reading the turns of a chat from the various formats that datasets use."""

import ast
import contextlib
import json
import re
from itertools import chain, cycle
from typing import Any

from minillm.data.files import with_lf
from minillm.data.rows import Record, text_of
from minillm.errors import require
from minillm.tokenization.chat_template import Turn, is_learned

ROLES = dict(system="system", developer="system", user="user", human="user", tool="tool")
ROLES |= dict(assistant="assistant", gpt="assistant", model="assistant")
PREAMBLE = "system", "system_prompt", "history"  # fields whose content is placed before a row's turns
_TURNS_AS_TEXT = re.compile(rf"\[\s*\{{.*?(role|from)['\"]: ?['\"]({'|'.join(ROLES)})['\"]", re.DOTALL | re.IGNORECASE)


def is_turn_list(value: Any) -> bool:
    return bool(_TURNS_AS_TEXT.match(value) if isinstance(value, str) else isinstance(value, list) and value)


def _parsed(value: Any) -> Any:
    """Parse a list or an object that a cell stores as JSON or as a Python literal. Return other values unchanged."""
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(Exception):
            return parse(value)
    return value


def _turn(row: Record) -> Turn:
    """Read one turn from the fields `role` and `content`, or from ShareGPT's `from` and `value`."""
    speaker, field = ("from", "value") if "from" in row.fields else ("role", "content")
    require(not row.fields.get("tool_calls"), f"{row.place}: tool calls are not supported. Write them in the content.")
    role = text_of(row, speaker).strip().lower()
    require(role in ROLES, f"{row.place}: the role {role!r} is unknown. Use one of {', '.join(ROLES)}.")
    if isinstance(row.fields.get(field), list):  # a list of parts; a part without text (an image) raises an error
        content = "".join(text_of(part, "text") for part in _nested_records(row, row.fields[field]))
    else:
        content = text_of(row, field)
    turn = {"role": ROLES[role], "content": with_lf(content)}
    weight = row.fields.get("weight")
    require(weight in (None, 0, 1), f"{row.place}: a turn's 'weight' must be 0 or 1, not {weight!r}.")
    return turn | {"weight": 0} if weight == 0 and is_learned(turn) else turn


def _nested_records(row: Record, given: Any) -> list[Record]:
    """Return the objects in a list as records, each with the file and line number of the enclosing row."""
    objects = list(map(_parsed, given)) if isinstance(given, list | tuple) else []
    valid = objects and all(isinstance(fields, dict) for fields in objects)
    require(valid, f'{row.place}: a chat must be a list of turns, like [{{"role": "user", "content": "Hello"}}].')
    return [row._replace(fields={name.lower(): fields[name] for name in fields}) for fields in objects]


def read_turns(row: Record, field: str) -> list[Turn]:
    given = _parsed(row.fields[field])
    match given:
        case [[_, _], *_] if field == "history":  # a list of [question, answer] pairs
            given = [dict(role=role, content=text) for role, text in zip(cycle(["user", "assistant"]), chain(*given))]
    return list(map(_turn, _nested_records(row, given)))


def with_preamble(row: Record, turns: list[Turn]) -> list[Turn]:
    """Prepend the row's system prompt and history to `turns`, without repeating an identical system turn."""
    if _parsed(row.fields.get("history")):
        turns = read_turns(row, "history") + turns
    for field in filter(row.fields.get, PREAMBLE[:2]):
        system = {"role": "system", "content": with_lf(text_of(row, field))}
        if system != turns[0]:
            turns = [system, *turns]
    return turns
