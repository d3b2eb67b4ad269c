"""Generating the assistant's next turn in a conversation."""

import copy
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.data.rows import Record, plain
from minillm.data.turns import read_turns
from minillm.errors import require
from minillm.generation.generate import pieces
from minillm.generation.options import Keywords, Options, explains_strategy_keywords
from minillm.generation.texts import Completion, TextSequence, from_tokens
from minillm.system.progress import log
from minillm.tokenization.chat_template import Template, Turn, chat_ends


@explains_strategy_keywords
def chat(checkpoint: Checkpoint, messages: Sequence[Turn], **keywords: Unpack[Keywords]) -> Completion:
    """Generate a reply to [{"role": "user", "content": ...}, ...], using the model's chat template.

    The keyword options are the same as for `generate`.
    """
    answer, coming, _ = begin_answer(checkpoint, messages, Options(**keywords))
    list(coming)
    return answer.completion()


def begin_answer(
    checkpoint: Checkpoint, messages: Sequence[Turn], options: Options
) -> tuple[TextSequence, Iterator[str], list[Turn]]:
    """Return the answer, an iterator that generates it piece by piece, and the turns that are in the prompt.

    The oldest turns are dropped until there is room for the answer. The answer stops at the end of the context at the
    latest, because a sliding window would lose the system prompt.
    """
    require_checkpoint(checkpoint)
    template, context = Template(checkpoint.tokenizer), checkpoint.model.config.context
    given = read_turns(Record(Path("chat"), 1, "conversation", {"messages": plain(messages)}), "messages")
    wanted = context if options.max_new_tokens is None else options.max_new_tokens
    room = context - min(wanted or context, context // 4)

    def since(begin: int) -> list[Turn]:
        return [turn for number, turn in enumerate(given) if number >= begin or turn["role"] == "system"]

    begins = [number for number, turn in enumerate(given) if turn["role"] == "user"]
    begins[:1] = [0]
    first = bisect_left(begins[:-1], True, key=lambda begin: len(template.encode_prompt(since(begin))) <= room)
    turns = since(begins[first])
    prompt = template.encode_prompt(turns)
    require(len(prompt) < context, f"The message and system prompt fill the context of {context:,}. Shorten them.")
    if dropped := len(given) - len(turns):
        log.info(f"The {dropped} oldest turns are left out, to fit the context of {context:,} tokens.")
    tokenizer = copy.copy(checkpoint.tokenizer)
    tokenizer.ends, tokenizer.examples = chat_ends(tokenizer), True
    checkpoint = replace(checkpoint, tokenizer=tokenizer)
    options = replace(options, max_new_tokens=min(wanted, context - len(prompt)))
    [answer] = from_tokens(checkpoint, [(template.render(turns), prompt)], options)
    return answer, pieces(checkpoint, answer, options), turns
