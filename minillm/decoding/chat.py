"""The assistant's next turn in a conversation."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from minillm.decoding.decoder import Completion, Decoder, Options
from minillm.decoding.strategies import Beam, Strategy, explains_strategy_keywords
from minillm.errors import require
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system.progress import log
from minillm.text.chat import Template, chat_ends
from minillm.text.rows import Record
from minillm.text.turns import Turn, read_turns


@explains_strategy_keywords
def chat(
    checkpoint: Checkpoint,
    messages: Sequence[Turn],
    *,
    strategy: Strategy = Options.strategy,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    no_repeat_ngram: int = 0,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] = (),
    speculative: bool = False,
) -> Completion:
    """Answer [{"role": "user", "content": ...}, ...] through the model's chat template, with `generate`'s options."""
    options = Options(strategy, max_new_tokens, seed, no_repeat_ngram, repetition_penalty, stop, speculative)
    decoder, turns = begin_answer(checkpoint, messages, options)
    return decoder.completions([Template(checkpoint.tokenizer).render(turns)])[0]


class Answer(Decoder):
    """Every step reads a KV cache that is as long as the limit. So a long limit is reached in stages, which double."""

    def __init__(self, checkpoint: Checkpoint, prompt: list[int], options: Options, limit: int):
        def begin_stage(so_far: list[int]) -> None:
            stage = limit if isinstance(options.strategy, Beam) else min(limit - len(so_far), len(so_far) or 128)
            Decoder.__init__(self, checkpoint, [prompt + so_far], replace(options, max_new_tokens=stage))

        self.begin_stage = begin_stage
        begin_stage([])
        self.rows[0].limit = limit

    def advance(self, stretch: int) -> None:
        rows = self.rows
        if self.length == self.prompt_length + self.limit:
            self.begin_stage(rows[0].tokens)
            self.rows = rows
        super().advance(stretch)


def begin_answer(checkpoint: Checkpoint, messages: Sequence[Turn], options: Options) -> tuple[Decoder, list[Turn]]:
    """A decoder, and the turns that it sees. The oldest exchanges go until there is room for an answer.

    The answer ends with the context at the latest, since a window that slid would lose the system turn.
    """
    require_checkpoint(checkpoint)
    template, context = Template(checkpoint.tokenizer), checkpoint.model.config.context
    given = read_turns(Record(Path("chat"), 1, "conversation", {"messages": messages}), "messages")
    wanted = context if options.max_new_tokens is None else options.max_new_tokens
    room = context - min(wanted or context, context // 4)

    def since(begin: int) -> list[Turn]:
        return [turn for number, turn in enumerate(given) if number >= begin or turn["role"] == "system"]

    begins = [number for number, turn in enumerate(given) if turn["role"] == "user"]
    begins[:1] = [0]
    first = bisect_left(begins[:-1], True, key=lambda begin: len(template.encode_prompt(since(begin))) <= room)
    turns = since(begins[first])
    prompt = template.encode_prompt(turns)
    require(len(prompt) < context, f"The message and any system turn fill the context of {context:,}. Shorten them.")
    if dropped := len(given) - len(turns):
        log.info(f"The {dropped} oldest turns are left out, to fit the context of {context:,} tokens.")
    tokenizer = copy.copy(checkpoint.tokenizer)
    tokenizer.ends = chat_ends(tokenizer)
    return Answer(replace(checkpoint, tokenizer=tokenizer), prompt, options, min(wanted, context - len(prompt))), turns
