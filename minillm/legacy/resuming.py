"""Detecting that an unfinished run of an earlier release would now be trained on different data."""

from pathlib import Path
from typing import Any

from minillm.data.batches import Batches
from minillm.data.corpus import CorpusStats
from minillm.errors import UsageError
from minillm.legacy.migrate import Header


class DataChangedError(UsageError):
    def __init__(self, run: Path):
        super().__init__(
            f"{run} was started by an earlier release, and its data files now give different text. Either the files "
            f"changed, or that release read them differently (see CHANGELOG.md). Use --init {run} with a new --out "
            "to fine-tune its model, or finish the run with that release."
        )


def require_same_targets(run: Path, header: Header, batches: Batches) -> None:
    """Raise an error if the batches so far have a different number of target tokens than the run recorded.

    Formats 1 to 4 store no hash of their batches, and may have used a different loss mask for the same examples.
    """
    if header["format"] < 5 and batches.store.has_loss_mask:
        targets = sum(int(batches.at(step)[1].sum()) for step in range(header["step"]))
        if targets != header["tokens_trained"]:
            raise DataChangedError(run)


def older_defaults(asked: Any, stats: CorpusStats) -> dict[str, Any]:
    """Return the defaults that depended on the data in format 5."""
    return (
        {"tokenizer": "bytes"} if stats.are_short and not (asked.init or str(asked.preset).startswith("gpt2")) else {}
    )
