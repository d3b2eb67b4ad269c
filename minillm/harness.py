"""An adapter that evaluates any checkpoint with lm-evaluation-harness.

Usage: `python -m minillm.harness --model_args pretrained=MODEL --tasks ...`
"""

import copy
import hashlib
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from minillm.errors import UsageError, import_extra, require
from minillm.evaluation.continuations import score_pairs, together
from minillm.evaluation.packing import Span
from minillm.evaluation.spans import score_spans
from minillm.generation.generate import extend_texts
from minillm.generation.options import Beam, Greedy, Options, Sample, Strategy
from minillm.generation.texts import from_tokens
from minillm.storage.loading import load
from minillm.tokenization.chat_template import Template, Turn, encode_rendered

try:
    import_extra("lm_eval", "harness", "lm-evaluation-harness needs")
except UsageError as error:
    if __name__ == "__main__":
        sys.exit(f"Error: {error}")
    raise

import lm_eval.models  # noqa: F401  (the harness registers its built-in models only if its registry is empty)
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

GENERATION_BATCH_SIZE = 8


@register_model("minillm")
class MiniLLM(LM):
    """The harness's model interface. `pretrained` is a model's folder or hub name, or a Checkpoint.

    The arguments that the harness adds by itself, such as `device` and `batch_size`, are ignored.
    """

    def __init__(self, pretrained: Any, dtype: str = "float32", plain: bool = False, **ignored: object):
        super().__init__()
        unknown = set(ignored) - {"device", "batch_size", "max_batch_size", "trust_remote_code"}
        require(not unknown, f"--model_args takes pretrained, dtype and plain, not {', '.join(sorted(unknown))}.")
        checkpoint = pretrained if hasattr(pretrained, "tokenizer") else load(pretrained, dtype=dtype, plain=plain)
        tokenizer: Any = copy.copy(checkpoint.tokenizer)
        tokenizer.encode = partial(encode_rendered, tokenizer)  # the harness passes a rendered chat as plain text
        self.checkpoint = replace(checkpoint, tokenizer=tokenizer)

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches its prompts."""
        return hashlib.sha256(self.chat_template().encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str:
        require(chat_template in (True, False, "default"), "Only a model's default chat template is supported.")
        return self.checkpoint.tokenizer.chat_template or ""

    def apply_chat_template(self, chat_history: list[Turn], add_generation_prompt: bool = True) -> str:
        """Render a chat as text. Without a generation prompt, the last turn is left open for the model to continue."""
        template = Template(self.checkpoint.tokenizer)
        turns = template.as_text(chat_history)
        text = template.render(turns, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = turns[-1]["content"]
        return "".join(text.rpartition(last if last in text else last.strip())[:2]) if last else text

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether it is the greedy one. An empty one scores 0."""
        pairs = [request.args for request in requests]
        scores = score_pairs(self.checkpoint, [pair for pair in pairs if pair[1]], together, progress=True)
        results = ((result.logprob, result.greedy) for result in scores)
        return [next(results) if continuation else (0.0, True) for _, continuation in pairs]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Return each text's log-probability.

        As in the harness, windows do not overlap, except that the last window extends back to fill the context.
        """
        tokenizer, context = self.checkpoint.tokenizer, self.checkpoint.model.config.context
        # The harness prepends a start token (BOS) even if the tokenizer has added one, and scores the second of them.
        encode = tokenizer.encode_prompt if tokenizer.starts_prompts else tokenizer.encode
        spans, owners = [], []
        for number, request in enumerate(requests):
            tokens = np.array([tokenizer.start, *encode(request.args[0])])
            for begin in range(1, len(tokens), context):
                end = min(begin + context, len(tokens))
                spans.append(Span(tokens[:end][-context - 1 :], end - begin))
                owners.append(number)
        sums = [scored.logprobs.sum(dtype=float) for scored in score_spans(self.checkpoint.model, spans, context)]
        return np.bincount(np.array(owners, int), sums, len(requests)).tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Generate a completion for each request. Prompts with the same options and similar lengths are batched."""
        queue = sorted((repr(request.args[1]), len(request.args[0]), number) for number, request in enumerate(requests))
        texts: dict[int, str] = {}
        for _, alike in groupby(queue, key=lambda entry: entry[0]):
            while batch := [number for *_, number in islice(alike, GENERATION_BATCH_SIZE)]:
                prompts = [requests[number].args[0] for number in batch]
                options = _options(dict(requests[batch[0]].args[1]), seed=batch[0])
                texts.update(zip(batch, self._continue(prompts, options), strict=True))
        return [texts[number] for number in sorted(texts)]

    def _continue(self, prompts: list[str], options: Options) -> list[str]:
        tokenizer = self.checkpoint.tokenizer
        # As in the harness, a prompt is truncated on the left to leave room for its completion. If max_new_tokens
        # would fill the whole context, the prompt is kept and the window slides instead.
        room = max(0, self.checkpoint.model.config.context - (options.max_new_tokens or 0))
        texts = from_tokens(self.checkpoint, [(x, tokenizer.encode_prompt(x)[-room:]) for x in prompts], options)
        list(extend_texts(self.checkpoint, texts, options, pause_every=16))
        return [text.text.removeprefix(tokenizer.prefix) for text in texts]


def _options(asked: dict[str, Any], seed: int) -> Options:
    """Convert the keyword arguments of transformers' `generate` to Options."""
    left: dict[str, Any] = dict(normalize_gen_kwargs(asked))
    filters: dict[str, Any] = {name: left.pop(name) for name in ("temperature", "top_p", "min_p") if name in left}
    filters["top_k"] = left.pop("top_k", None) or None
    sample, beams, penalty = left.pop("do_sample"), left.pop("num_beams", 1), left.pop("length_penalty", 1.0)
    require(beams == 1 or not sample, "The task sets both do_sample and num_beams, but beam sampling is not supported.")
    strategy: Strategy = Beam(width=beams, length_penalty=penalty) if beams > 1 else Greedy()
    options = Options(
        strategy=Sample(**filters) if sample else strategy,
        max_new_tokens=left.pop("max_gen_toks"),
        seed=seed,
        no_repeat_ngram=left.pop("no_repeat_ngram_size", 0),
        repetition_penalty=left.pop("repetition_penalty", 1.0),
        stop=list(filter(None, left.pop("until"))),
    )
    require(not left, f"The task asks for {', '.join(left)}, which the adapter does not implement.")
    return options


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    sys.argv[1:] = ["run", "--model", "minillm", *sys.argv[1:]]
    try:
        cli_evaluate()
    except UsageError as error:
        sys.exit(f"Error: {error}")
