"""A chat is turns. Its model's template writes them as one text, in which only the assistant's tokens are learned."""

import copy
import functools
import json
import os
import re
from datetime import datetime
from itertools import pairwise
from typing import Any

import jinja2.sandbox

from minillm.errors import UsageError, require
from minillm.system.progress import log
from minillm.tokenization.tokenizer import END_OF_TEXT, Tokenizer

Turn = dict[str, Any]  # a role and a content, and a weight of 0 for an answer that is not to be learned
TRAINING_DAY = datetime(2024, 7, 26)  # what a template takes for today in data: Llama 3's date where it has no clock
_CUT = "\ufdd0"  # no character in Unicode. Text is tokenized apart on its two sides, so no marker forms across it.


def is_learned(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The simple template is Zephyr's, which llama.cpp has built in. A turn closes with the end token.

    llama.cpp knows it by the comment, and would take a whole <|assistant|> for another model's.
    """
    if tokenizer.chat_template:
        return tokenizer
    start, end = tokenizer.piece(tokenizer.start) * tokenizer.starts_prompts, tokenizer.piece(tokenizer.end_of_text)
    log.info(f"The model has no chat template, so a turn is <|role|>, a line break, its text, {end} and a line break.")
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = (
        start + "{# <|user|> #}{% for turn in messages %}{{ '<|' + turn.role + '|>\\n' + turn.content }}" + end + "\n"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant' + '|>\\n' }}{% endif %}"
    )
    return tokenizer


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """With transformers' settings and helpers. A template is a stranger's code, so it runs in the sandbox."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = functools.partial(require, False)
    # Its {% generation %} block only marks what is inside, as {% with %} does.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))


def encode_apart(tokenizer: Tokenizer, text: str, before: str = "") -> list[int]:
    """The tokens of a rendered chat, in which a marker that was typed inside a message stays text."""
    tokens = []
    for part in text.split(_CUT):
        tokens += tokenizer.encode_array(part, before.rpartition(_CUT)[2]).tolist()
        before = part
    return tokens


def chat_ends(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The end of a text, the end of a turn, and any others. A model's settings do not always list the second."""
    turn_end = Template(tokenizer).end if tokenizer.chat_template else tokenizer.end_of_text
    return tuple(dict.fromkeys([tokenizer.end_of_text, turn_end, *tokenizer.ends]))


class Template:
    def __init__(self, tokenizer: Tokenizer, day: datetime | None = None):
        remedy = "Continue a text with `generate`, or train the model on chats first."
        require(tokenizer.chat_template, f"This model has no chat template. {remedy}")
        self.tokenizer, self.day = tokenizer, day or datetime.now()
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
            return _compile(self.tokenizer.chat_template).render(names, strftime_now=self.day.strftime)
        except Exception as error:  # a template can fail as any program can
            raise UsageError(f"The model's chat template failed: {str(error)[:300]}") from None

    def encode_prompt(self, turns: list[Turn]) -> list[int]:
        """Up to where the assistant's next turn begins. The template writes any start token itself."""
        return encode_apart(self.tokenizer, self.render(self.as_text(turns))) or [self.tokenizer.start]

    def encode_chat(self, turns: list[Turn]) -> tuple[list[int], list[bool]]:
        """Tokens up to the last answer's end, and the loss mask: true for each answer that is learned and its end."""
        answers = [number for number, turn in enumerate(turns, 1) if turn["role"] == "assistant"]
        turns = self.as_text(turns)
        tokens: list[int] = []
        mask: list[bool] = []
        written: list[str] = []
        for begin, end in pairwise([0, *answers]):
            # Rendering all the past for each answer would take quadratic time, so the first exchange stands for it.
            chat = turns[: min(begin, answers[0])] + turns[begin:end]
            whole, past = self.render(chat, add_generation_prompt=False), "".join(written[:1])
            prompt = os.path.commonprefix([whole, self.render(chat[:-1])])
            answer, closing, _ = whole.removeprefix(prompt).partition(self.tokenizer.piece(self.end))
            question = prompt.removeprefix(past)
            asked = encode_apart(self.tokenizer, question, past) or [self.tokenizer.start] * (not tokens)
            answered = [*encode_apart(self.tokenizer, answer, prompt), self.end]
            tokens += asked + answered
            mask += [False] * len(asked) + [is_learned(chat[-1])] * len(answered)
            written.append(question + answer + closing)
        same = self.render(turns[: answers[-1]], add_generation_prompt=False).startswith("".join(written))
        require(same, "The chat template rewrites earlier turns, or numbers them. Give one answer a chat.")
        return tokens, mask

    def as_text(self, turns: list[Turn]) -> list[Turn]:
        """A marker that is typed inside a message is cut after its first character."""
        return [turn | {"content": re.sub(f"(?={self._markers}).", rf"\g<0>{_CUT}", turn["content"])} for turn in turns]
