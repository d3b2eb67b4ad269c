"""Chat templates, which render a list of turns as one text. Only the assistant's tokens count toward the loss."""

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

Turn = dict[str, Any]  # "role" and "content", plus a "weight" of 0 to exclude an answer from the loss
# The date that templates use as "today" when rendering a dataset. It is the fallback date of Llama 3's template.
TRAINING_DATE = datetime(2024, 7, 26)
# A Unicode noncharacter that marks a split point. The text on each side is tokenized separately, so that no special
# token can form across it.
_SPLIT = "\ufdd0"


def is_learned(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer, or a copy with a default chat template if it has none.

    The default is Zephyr's template, in which each turn ends with the end token. llama.cpp has it built in, and detects
    it by the Jinja comment. The string <|assistant|> is written in two parts, because llama.cpp would otherwise detect
    another model's template.
    """
    if tokenizer.chat_template:
        return tokenizer
    start, end = tokenizer.piece(tokenizer.start) * tokenizer.starts_prompts, tokenizer.piece(tokenizer.end_of_text)
    log.info(f"The model has no chat template, so each turn is written as <|role|>, newline, text, {end}, newline.")
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = (
        start + "{# <|user|> #}{% for turn in messages %}{{ '<|' + turn.role + '|>\\n' + turn.content }}" + end + "\n"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant' + '|>\\n' }}{% endif %}"
    )
    return tokenizer


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """Compile a template with transformers' settings and helpers. Templates are untrusted, so they run in a sandbox."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = functools.partial(require, False)
    # transformers' {% generation %} block only marks its contents, so it can be replaced by {% with %}.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))


def encode_rendered(tokenizer: Tokenizer, text: str, before: str = "") -> list[int]:
    """Tokenize a rendered chat. A special token that was typed inside a message is encoded as ordinary text."""
    tokens = []
    for part in text.split(_SPLIT):
        tokens += tokenizer.encode_array(part, before.rpartition(_SPLIT)[2]).tolist()
        before = part
    return tokens


def chat_ends(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the tokens that end a reply: end-of-text, end-of-turn, and any other end tokens.

    The end-of-turn token comes from the template, because a model's configuration does not always list it.
    """
    turn_end = Template(tokenizer).end if tokenizer.chat_template else tokenizer.end_of_text
    return tuple(dict.fromkeys([tokenizer.end_of_text, turn_end, *tokenizer.ends]))


class Template:
    def __init__(self, tokenizer: Tokenizer, day: datetime | None = None):
        remedy = "Use `generate` to continue a text, or fine-tune the model on chats first."
        require(tokenizer.chat_template, f"This model has no chat template. {remedy}")
        self.tokenizer, self.day = tokenizer, day or datetime.now()
        exchange = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _SPLIT}], False)
        # A marker is a special token, or any other added token that the template writes around a turn.
        added = {token.content: id for id, token in getattr(tokenizer, "added", {}).items()}
        markers = tokenizer.markers | {text: id for text, id in added.items() if text in exchange and text.strip()}
        self._markers = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        closing = re.search(self._markers, exchange.partition(_SPLIT)[2])
        self.end = markers[closing[0]] if closing else tokenizer.end_of_text  # the token that ends an assistant turn

    def render(self, turns: list[Turn], add_generation_prompt: bool = True) -> str:
        """Return the same text as transformers' `apply_chat_template`."""
        names: dict[str, Any] = dict(self.tokenizer.roles) or {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
        names |= {"messages": turns, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        try:
            return _compile(self.tokenizer.chat_template).render(names, strftime_now=self.day.strftime)
        except Exception as error:  # a template is a program, and can raise any exception
            raise UsageError(f"The model's chat template failed: {str(error)[:300]}") from None

    def encode_prompt(self, turns: list[Turn]) -> list[int]:
        """Tokenize a chat up to the start of the next assistant turn. Only the template adds a start token."""
        return encode_rendered(self.tokenizer, self.render(self.as_text(turns))) or [self.tokenizer.start]

    def encode_chat(self, turns: list[Turn]) -> tuple[list[int], list[bool]]:
        """Return a chat's tokens up to the end of its last answer, and their loss mask.

        The mask is true for each answer and its end token, unless the answer has a weight of 0.
        """
        answers = [number for number, turn in enumerate(turns, 1) if turn["role"] == "assistant"]
        turns = self.as_text(turns)
        tokens: list[int] = []
        mask: list[bool] = []
        written: list[str] = []
        for begin, end in pairwise([0, *answers]):
            # Rendering the full history for each answer would take quadratic time, so only its first exchange is used.
            chat = turns[: min(begin, answers[0])] + turns[begin:end]
            whole, past = self.render(chat, add_generation_prompt=False), "".join(written[:1])
            prompt = os.path.commonprefix([whole, self.render(chat[:-1])])
            answer, closing, _ = whole.removeprefix(prompt).partition(self.tokenizer.piece(self.end))
            question = prompt.removeprefix(past)
            asked = encode_rendered(self.tokenizer, question, past) or [self.tokenizer.start] * (not tokens)
            answered = [*encode_rendered(self.tokenizer, answer, prompt), self.end]
            tokens += asked + answered
            mask += [False] * len(asked) + [is_learned(chat[-1])] * len(answered)
            written.append(question + answer + closing)
        same = self.render(turns[: answers[-1]], add_generation_prompt=False).startswith("".join(written))
        require(same, "The chat template rewrites earlier turns, or numbers them. Use only one answer per chat.")
        return tokens, mask

    def as_text(self, turns: list[Turn]) -> list[Turn]:
        """Escape any marker inside a message, by inserting a split point after its first character."""
        return [
            turn | {"content": re.sub(f"(?={self._markers}).", rf"\g<0>{_SPLIT}", turn["content"])} for turn in turns
        ]
