"""Any checkpoint under lm-evaluation-harness: `python -m minillm.harness --model_args pretrained=MODEL --tasks ...`"""

import sys
from collections import defaultdict
from typing import Any

import numpy as np

from minillm.decoding.generation import generate
from minillm.decoding.strategies import Greedy, Sample, Strategy
from minillm.errors import UsageError, import_extra, require
from minillm.evaluation.spans import Span, score_spans
from minillm.evaluation.tasks import score
from minillm.storage.sources import load

try:
    import_extra("lm_eval", "harness", "lm-evaluation-harness needs")
except UsageError as error:
    if __name__ == "__main__":
        sys.exit(f"Error: {error}")
    raise

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

PROMPTS_AT_ONCE = 8


@register_model("minillm")
class MiniLLM(LM):
    """`pretrained` is a MODEL or a Checkpoint. The harness always passes a device and a batch size, unused here."""

    def __init__(self, pretrained: Any, dtype: str = "float32", plain: bool = False, **chosen_by_us: object):
        super().__init__()
        unknown = set(chosen_by_us) - {"device", "batch_size", "max_batch_size"}
        require(not unknown, f"--model_args takes pretrained, dtype and plain, not {', '.join(sorted(unknown))}.")
        self.checkpoint = pretrained if hasattr(pretrained, "tokenizer") else load(pretrained, dtype=dtype, plain=plain)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        scores = score(self.checkpoint, [request.args for request in requests], progress=True)
        return [(result.logprob, result.greedy) for result in scores]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """The harness's windows do not overlap, but for the last, which reaches back for a full context."""
        tokenizer, context = self.checkpoint.tokenizer, self.checkpoint.model.config.context
        spans, owners = [], []
        for number, request in enumerate(requests):
            tokens = np.array([tokenizer.start, *tokenizer.encode(request.args[0])])
            for begin in range(1, len(tokens), context):
                end = min(begin + context, len(tokens))
                spans.append(Span(tokens[max(0, end - context - 1) : end], end - begin))
                owners.append(number)
        sums = [scored.logprobs.sum(dtype=float) for scored in score_spans(self.checkpoint.model, spans, context)]
        return np.bincount(np.array(owners, int), sums, len(requests)).tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            numbers.sort(key=lambda number: len(requests[number].args[0]))
            for begin in range(0, len(numbers), PROMPTS_AT_ONCE):
                batch = numbers[begin : begin + PROMPTS_AT_ONCE]
                prompts = [requests[number].args[0] for number in batch]
                texts.update(
                    zip(batch, self._continue(prompts, dict(requests[batch[0]].args[1]), batch[0]), strict=True)
                )
        return [texts[number] for number in range(len(requests))]

    def _continue(self, prompts: list[str], options: dict[str, Any], seed: int) -> list[str]:
        until = options.pop("until", None) or []
        limits = [options.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in options]
        filters = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "min_p") if name in options}
        strategy: Strategy = Sample(**filters) if options.pop("do_sample", filters.get("temperature")) else Greedy()
        require(not options, f"The task asks for {', '.join(options)}, which the adapter does not implement.")
        stop = [until] if isinstance(until, str) else list(filter(None, until))
        results = generate(
            self.checkpoint, prompts, strategy=strategy, max_new_tokens=(limits or [256])[0], stop=stop, seed=seed
        )
        return [result.text for result in results]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    sys.argv[1:] = ["run", "--model", "minillm", *sys.argv[1:]]
    cli_evaluate()
