"""From a prompt to its text: prefill reads the prompt, and then each step feeds one token and chooses the next.

Attention keeps the keys and values of earlier tokens in a KV cache, so a step computes only the newest. The steps run
in a compiled loop, which pauses now and then so that the host can turn tokens into text. A `Text` is one prompt and
its answer on the host, and a `State` is a batch of them on the device.

Read `transposed(model, rows)` and `untranspose(model)` as the model. For a small batch a CPU is faster if the matrices
lie transposed in memory: the first stores them so, and the second gives them their shapes back inside compiled code.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Int

from minillm.checkpoint import Checkpoint
from minillm.core.beam import beam_search
from minillm.core.decode import State, can_cache, repeat_while
from minillm.core.gpt import GPT
from minillm.core.layers import KVCache
from minillm.core.sampling import choose
from minillm.errors import as_strings
from minillm.fast.weight_layout import lengthen, transposed, untranspose
from minillm.generation import speculative
from minillm.generation.options import Beam, Keywords, Options, explains_strategy_keywords
from minillm.generation.rules import Rules
from minillm.generation.texts import Completion, Text, batches, begin_texts, report_speculation
from minillm.system import devices, hardware
from minillm.system.progress import Reporter, quiet


@explains_strategy_keywords
def generate(
    checkpoint: Checkpoint,
    prompts: str | Sequence[str],
    *,
    samples: int = 1,
    progress: Reporter | bool = quiet,
    **keywords: Unpack[Keywords],
) -> list[Completion]:
    """Continue each prompt `samples` times, by 100 tokens unless told otherwise. Without a seed, each call differs."""
    options = Options(**keywords)
    texts = begin_texts(checkpoint, as_strings(prompts), options, samples)  # this tokenizes the prompts
    for batch in batches(checkpoint.model.config, texts, options, progress):
        for _ in decode(checkpoint, batch, options, pause_every=16 if options.stop else 1024):
            pass
    report_speculation(texts)
    return [text.completion() for text in texts]


@explains_strategy_keywords
def stream(checkpoint: Checkpoint, prompt: str, **keywords: Unpack[Keywords]) -> Iterator[str]:
    """Yield `generate`'s text as it comes, in whole characters. Beam search knows its text only at the end."""
    options = Options(**keywords)
    [text] = begin_texts(checkpoint, as_strings([prompt]), options)
    return pieces(checkpoint, text, options)


def pieces(checkpoint: Checkpoint, text: Text, options: Options) -> Iterator[str]:
    shown = 0
    for _ in decode(checkpoint, [text], options, pause_every=max(4, hardware.steps_between_checks())):
        if piece := text.text[shown:]:
            shown += len(piece)
            yield piece
    report_speculation([text])


def decode(checkpoint: Checkpoint, texts: list[Text], options: Options, pause_every: int) -> Iterator[None]:
    """Extend the texts until each has met an end token, a stop text or its limit. Yields at each pause."""
    model, context = checkpoint.model, checkpoint.model.config.context
    rules = Rules.of(checkpoint, options, [text.number for text in texts])
    # A model that someone has changed may give other results from a KV cache. Each step then reads the whole text.
    cached = can_cache(model, texts, tree=bool(options.beams))
    take_step, drafts = Partial(step), 0
    if options.speculative:  # a step that guesses several tokens ahead, and gives the same text
        model, take_step, drafts = speculative.prepare(model)
    if cached:
        model = transposed(model, len(texts) * (options.beams or 1 + drafts))

    state = None
    while not all(text.finish for text in texts):
        with devices.explain_memory("Use shorter prompts or fewer --beams, or lower --max-new-tokens."):
            if state is None or state.is_outgrown(texts, context):  # at first, and when the window must slide
                state = prefill(checkpoint.model, State.of(texts, context, drafts), cached)
            if isinstance(options.strategy, Beam):
                state = beam_search(model, rules, state, texts, options.strategy)
            else:  # `going_on` makes the unfinished rows active, for at most `pause_every` more tokens
                state = run(take_step, model, rules, state.going_on(texts, context, pause_every))
            state.hand_over(texts)  # which decodes the new tokens, and looks for stop texts
        yield


def prefill(model: GPT, state: State, cached: bool) -> State:
    """Read each text so far in one pass, to fill the KV caches. Its last token is fed again by the first step."""
    if not cached:
        return state
    window, length = state.window(model.config.context), min(model.config.context, state.tokens.shape[1])
    return state._replace(caches=keys_and_values(transposed(model, window.size), window, length))


@functools.partial(jax.jit, static_argnames="length")
def keys_and_values(model: GPT, window: Int[Array, "batch time"], length: int) -> list[KVCache]:
    """Compiled code needs fixed shapes, so the caches get their whole `length` now, with zeros for what is to come."""
    _, caches = untranspose(model).forward(window)
    return lengthen(caches, length - window.shape[1])


@functools.partial(jax.jit, donate_argnames="state")
def run(take_step: Callable[[GPT, Rules, State], State], model: GPT, rules: Rules, state: State) -> State:
    """The compiled loop: take steps while any row is active."""
    return repeat_while(lambda now: now.active.any(), lambda now: take_step(untranspose(model), rules, now), state)


def step(model: GPT, rules: Rules, state: State) -> State:
    activations, state = state.feed(model)  # model.forward on each row's last token, which joins the KV caches
    logits = model.logits(activations.features[:, 0])
    token = choose(rules, logits, state.tokens, state.length)
    return state.append(rules, token, logits, state.active)  # an end token makes its row inactive
