"""Reversible escaping of CSV cells, so that a spreadsheet does not run their text as a formula (CSV injection)."""

import re

_CURRENCY = r"(?:[ \xa0]?[%‰$€£¥₹])?"
_DIGITS = r"(?:\d+(?:[.,]\d+|['’ \xa0\u202f]\d{3})*[.,]?|[.,]\d+)"
_NUMBER = re.compile(rf" *[-+]?{_CURRENCY}{_DIGITS}(?:[eE][-+]?\d+)?{_CURRENCY} *")
# A spreadsheet that expects another delimiter ignores our quotes, so a cell may also begin after these characters.
_CELL_START = r"(?<![^;\t\n\r])"
_FORMULA = r"""(?=(?:['"]|[^\S\t\n\r])*[-=+@－＝＋＠])"""


def escape(text: str) -> str:
    """Insert an apostrophe wherever a formula could begin. Numbers are left unchanged."""
    return text if _NUMBER.fullmatch(text) else re.sub(_CELL_START + _FORMULA, "'", text)


def unescape(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", text)


def is_our_header(headings: list[str]) -> bool:
    """Return whether minillm wrote this table. In any other table, an apostrophe is part of the text."""
    ours = {"document", "position"}, {"document", "source", "logprob"}, {"example", "source", "logprobs"}
    return any(names.issubset(headings) for names in ours)
