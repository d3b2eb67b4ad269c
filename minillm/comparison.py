"""Several models side by side."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minillm.errors import require
from minillm.evaluation import Evaluation, perplexity
from minillm.model.weights import count_parameters
from minillm.progress import Reporter, quiet
from minillm.storage import native
from minillm.storage.sources import locate, read
from minillm.text.corpus import Corpus
from minillm.training.run import read_result


@dataclass(frozen=True)
class Entry:
    model: str
    settings: dict[str, Any]  # only those in which the models differ
    parameters: int
    step: int
    tokens_trained: int | None
    result: Evaluation | None


@dataclass(frozen=True)
class Comparison:
    models: list[Entry]  # best first
    ranked_by: str | None  # a field of `result`
    reason: str


def compare(
    models: Sequence[str | os.PathLike[str]], data: Corpus | None = None, *, progress: Reporter = quiet
) -> Comparison:
    """Score models on the same data or, without any, set finished runs' final validations side by side."""
    require(models, "Give at least one model to compare.")
    rows, tokenizers, texts = [], set(), set()
    for source in models:
        stored = None if data else read_result(Path(source))
        folder = native.step_folder(Path(source), stored["step"]) if stored else locate(source)
        checkpoint = read(folder or source)
        training = native.read_header(folder)["training"] if folder else None
        settings = dict(training["settings"]) if training else {}
        result = perplexity(checkpoint, data, progress=progress) if data else None
        if stored:
            result = Evaluation(**stored["validation"])
            texts.add(settings["val_data"])
        config, future = asdict(checkpoint.model.config), checkpoint.model.config.future
        settings |= {name: value for name, value in config.items() if name != "future" and settings.get(name) is None}
        settings |= {"future_layers": future.layers if future else 0, "future_input": future and future.input}
        settings |= {"lookahead": checkpoint.model.config.lookahead}
        parameters = count_parameters(checkpoint.model).total
        rows.append(Entry(os.fspath(source), settings, parameters, checkpoint.step, checkpoint.tokens_trained, result))
        tokenizers.add(checkpoint.tokenizer.pieces)

    names = dict.fromkeys(name for row in rows for name in row.settings)
    differing = [name for name in names if len({row.settings.get(name) for row in rows}) > 1]
    rows = [replace(row, settings={name: row.settings.get(name) for name in differing}) for row in rows]
    if len(texts) > 1 or not all(row.result for row in rows):
        return Comparison(rows, None, "Not ranked: they are not all finished runs validated on one text. Give --data.")
    ranked_by, reason = "loss", "Ranked by loss, as perplexity would rank them: the models share a tokenizer."
    if len(tokenizers) > 1:
        ranked_by = "bits_per_byte"
        reason = "Ranked by bits per byte: perplexity is per token, and these tokenizers cut the same text differently."
    return Comparison(sorted(rows, key=lambda row: getattr(row.result, ranked_by)), ranked_by, reason)
