"""Checking that an unfinished run of an earlier release would be trained on the same data, by the same code."""

from pathlib import Path

from minillm.data.batches import Batches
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


def traced_dtype(header: Header) -> str | None:
    """Return the dtype in which a run's training step was hashed, unless it is float32. Format 5 used the run's own."""
    dtype = header["training"]["settings"]["dtype"]
    return dtype if header["format"] == 5 and dtype != "float32" else None
