"""A chat's turns, from the many ways in which data sets store them."""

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
PREAMBLE = "system", "system_prompt", "history"  # fields of a row that stand before its turns
_TURNS_AS_TEXT = re.compile(rf"\[\s*\{{.*?(role|from)['\"]: ?['\"]({'|'.join(ROLES)})['\"]", re.DOTALL | re.IGNORECASE)


def lists_turns(value: Any) -> bool:
    return bool(_TURNS_AS_TEXT.match(value) if isinstance(value, str) else isinstance(value, list) and value)


def _parsed(value: Any) -> Any:
    """A cell holds a list or an object as JSON, or as Python prints it."""
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(Exception):
            return parse(value)
    return value


def _turn(row: Record) -> Turn:
    """From `role` and `content`, or ShareGPT's `from` and `value`."""
    speaker, field = ("from", "value") if "from" in row.fields else ("role", "content")
    require(not row.fields.get("tool_calls"), f"{row.place}: tool calls are not read. Write them in the content.")
    role = text_of(row, speaker).strip().lower()
    require(role in ROLES, f"{row.place}: the role {role!r} is unknown. Use one of {', '.join(ROLES)}.")
    if isinstance(row.fields.get(field), list):  # of parts; an image has no text, and is refused
        content = "".join(text_of(part, "text") for part in _inside(row, row.fields[field]))
    else:
        content = text_of(row, field)
    turn = {"role": ROLES[role], "content": with_lf(content)}
    weight = row.fields.get("weight")
    require(weight in (None, 0, 1), f"{row.place}: a turn's 'weight' must be 0 or 1, not {weight!r}.")
    return turn | {"weight": 0} if weight == 0 and is_learned(turn) else turn


def _inside(row: Record, given: Any) -> list[Record]:
    """The objects of a list, as rows in the place of the row that holds them."""
    objects = list(map(_parsed, given)) if isinstance(given, list | tuple) else []
    valid = objects and all(isinstance(fields, dict) for fields in objects)
    require(valid, f'{row.place}: a chat must list turns, such as [{{"role": "user", "content": "Hello"}}].')
    return [row._replace(fields={name.lower(): fields[name] for name in fields}) for fields in objects]


def read_turns(row: Record, field: str) -> list[Turn]:
    given = _parsed(row.fields[field])
    match given:
        case [[_, _], *_] if field == "history":  # questions with their answers
            given = [dict(role=role, content=text) for role, text in zip(cycle(["user", "assistant"]), chain(*given))]
    return list(map(_turn, _inside(row, given)))


def with_preamble(row: Record, turns: list[Turn]) -> list[Turn]:
    """After the row's system prompt and history. What the turns already begin with is not said twice."""
    if _parsed(row.fields.get("history")):
        turns = read_turns(row, "history") + turns
    for field in filter(row.fields.get, PREAMBLE[:2]):
        system = {"role": "system", "content": with_lf(text_of(row, field))}
        if system != turns[0]:
            turns = [system, *turns]
    return turns
