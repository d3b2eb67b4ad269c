"""Keeping a spreadsheet from running the text in a CSV file as a formula, and getting the same text back."""

import re

_CURRENCY = r"(?:[ \xa0]?[%‰$€£¥₹])?"
_DIGITS = r"(?:\d+(?:[.,]\d+|['’ \xa0\u202f]\d{3})*[.,]?|[.,]\d+)"
_NUMBER = re.compile(rf" *[-+]?{_CURRENCY}{_DIGITS}(?:[eE][-+]?\d+)?{_CURRENCY} *")
# A spreadsheet that expects another separator ignores our quotes, so a cell may also begin after any of these.
_CELL_START = r"(?<![^;\t\n\r])"
_FORMULA = r"""(?=(?:['"]|[^\S\t\n\r])*[-=+@－＝＋＠])"""


def escape(text: str) -> str:
    """Put an apostrophe wherever a formula could begin. A number is left as it is."""
    return text if _NUMBER.fullmatch(text) else re.sub(_CELL_START + _FORMULA, "'", text)


def unescape(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", text)


def is_our_header(headings: list[str]) -> bool:
    """Whether minillm wrote this table. In any other table, an apostrophe is part of the text."""
    ours = {"document", "position"}, {"document", "source", "logprob"}, {"example", "source", "logprobs"}
    return any(names.issubset(headings) for names in ours)
