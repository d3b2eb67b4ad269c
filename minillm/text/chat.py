"""A chat is turns. Its model's template writes them as one text, in which only the assistant's tokens are learned."""

import copy
import functools
import json
import os
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2.sandbox

from minillm.errors import UsageError, require
from minillm.system.progress import log
from minillm.text.files import with_lf
from minillm.text.rows import Record, text_of
from minillm.text.tokenizer import END_OF_TEXT, Tokenizer

Turn = dict[str, str]  # a role and a content
ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_CUT = "\ufdd0"  # no character in Unicode. Text is tokenized apart on its two sides, so no marker forms across it.


def read_turns(row: Record, field: str) -> list[Turn]:
    """A list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    given, turns = row.fields.get(field), []
    listed = isinstance(given, list | tuple) and given and all(isinstance(turn, dict) for turn in given)
    require(listed, f'{row.place}: {field!r} must list turns, such as [{{"role": "user", "content": "Hello"}}].')
    for turn in given:
        names = ("from", "value") if "from" in turn else ("role", "content")
        require(not turn.get("tool_calls"), f"{row.place}: tool calls are not read. Write them in the content.")
        role, content = (text_of(row._replace(fields=turn), name) for name in names)
        role = role.strip().lower()
        require(role in ROLES, f"{row.place}: the role {role!r} is unknown. Use one of {', '.join(ROLES)}.")
        turns.append({"role": ROLES[role], "content": with_lf(content)})
    return turns


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Every turn of the simple template closes with the end token, which no message can hold."""
    if tokenizer.chat_template:
        return tokenizer
    start, end = tokenizer.piece(tokenizer.start) * tokenizer.starts_prompts, tokenizer.piece(tokenizer.end_of_text)
    log.info(f"The model has no chat template, so a turn is its role, a line break, its text and {end}.")
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = (
        start + "{% for turn in messages %}{{ turn.role + '\\n' + turn.content }}" + end + "{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
    )
    return tokenizer


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """With transformers' settings and helpers. A template is a stranger's code, so it runs in the sandbox."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
    # Its {% generation %} block only marks what is inside, as {% with %} does.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))


class Template:
    def __init__(self, tokenizer: Tokenizer):
        remedy = "Continue a text with `generate`, or train the model on chats first."
        require(tokenizer.chat_template, f"This model has no chat template. {remedy}")
        self.tokenizer = tokenizer
        exchange = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _CUT}], False)
        # A marker is a special token, or any other added one that the template writes around a turn.
        added = {token.content: id for id, token in getattr(tokenizer, "added", {}).items()}
        markers = tokenizer.markers | {text: id for text, id in added.items() if text in exchange and text.strip()}
        self._markers = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        closing = re.search(self._markers, exchange.partition(_CUT)[2])
        self.end = markers[closing[0]] if closing else tokenizer.end_of_text  # of the assistant's turn

    def render(self, turns: list[Turn], add_generation_prompt: bool = True) -> str:
        """The text of transformers' `apply_chat_template`."""
        names: dict[str, Any] = dict(self.tokenizer.roles) or {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
        names |= {"messages": turns, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        try:
            return _compile(self.tokenizer.chat_template).render(names)
        except Exception as error:  # a template can fail as any program can
            raise UsageError(f"The model's chat template failed: {str(error)[:300]}") from None

    def encode_prompt(self, turns: list[Turn]) -> list[int]:
        """Up to where the assistant's next turn begins. The template writes any start token itself."""
        return self._encode(self.render(self._as_text(turns))) or [self.tokenizer.start]

    def encode_chat(self, turns: list[Turn]) -> tuple[list[int], list[bool]]:
        """Tokens up to the last answer's end, and the loss mask: true for each answer and its end."""
        turns, written = self._as_text(turns), ""
        tokens: list[int] = []
        mask: list[bool] = []
        for number in (number for number, turn in enumerate(turns) if turn["role"] == "assistant"):
            whole = self.render(turns[: number + 1], add_generation_prompt=False)
            prompt = os.path.commonprefix([whole, self.render(turns[:number])])
            require(prompt.startswith(written), "The chat template rewrites earlier turns. Give one answer a chat.")
            answer, end, _ = whole.removeprefix(prompt).partition(self.tokenizer.piece(self.end))
            asked = self._encode(prompt.removeprefix(written), written) or [self.tokenizer.start] * (not tokens)
            answered = [*self._encode(answer, prompt), self.end]
            tokens += asked + answered
            mask += [False] * len(asked) + [True] * len(answered)
            written = prompt + answer + end
        return tokens, mask

    def _as_text(self, turns: list[Turn]) -> list[Turn]:
        """A marker that is typed inside a message is cut after its first character."""
        return [turn | {"content": re.sub(f"(?={self._markers}).", rf"\g<0>{_CUT}", turn["content"])} for turn in turns]

    def _encode(self, text: str, before: str = "") -> list[int]:
        parts = text.split(_CUT)
        befores = [before.rpartition(_CUT)[2], *parts]
        return [token for x in zip(parts, befores, strict=False) for token in self.tokenizer.encode_array(*x).tolist()]
