"""The assistant's next turn in a conversation."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from minillm.decoding.decoder import Completion, Decoder, Options
from minillm.decoding.strategies import Strategy, explains_strategy_keywords
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system.progress import log
from minillm.text.chat import Template, Turn, read_turns
from minillm.text.rows import Record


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


def begin_answer(checkpoint: Checkpoint, messages: Sequence[Turn], options: Options) -> tuple[Decoder, list[Turn]]:
    """A decoder, and the turns that it sees. The oldest exchanges go until there is room for an answer."""
    require_checkpoint(checkpoint)
    template, context = Template(checkpoint.tokenizer), checkpoint.model.config.context
    turns = read_turns(Record(Path("chat"), 1, "conversation", {"messages": messages}), "messages")
    room = context - min(options.max_new_tokens or context, context // 4)
    while len(prompt := template.encode_prompt(turns)) > room:
        questions = [number for number, turn in enumerate(turns) if turn["role"] == "user"]
        if len(questions) < 2:
            break
        turns = [turn for number, turn in enumerate(turns) if number >= questions[1] or turn["role"] == "system"]
    if dropped := len(messages) - len(turns):
        log.info(f"The {dropped} oldest turns are left out, to fit the context of {context:,} tokens.")
    tokenizer = copy.copy(checkpoint.tokenizer)  # a model's settings do not always list the end of a turn as an end
    tokenizer.ends = tuple(dict.fromkeys([*tokenizer.ends, template.end]))
    return Decoder(replace(checkpoint, tokenizer=tokenizer), [prompt], options), turns
