"""Deciding whether two runs were trained by the same code, from the records that training/code_record.py makes."""

from typing import Any

from minillm.experiments.model_outputs import outputs_agree

CodeRecord = dict[str, Any]
TRACED = {
    "step": "its traced training step is different",
    "start": "its initialization is different",
    "loop": "its training loop is different",
}
MEASURED = {"schedule": "its learning rate schedule is different", "batches": "its batches are different"}
ACROSS_VERSIONS = (
    "Traced code cannot be compared across versions, so the check used the model's outputs, the schedule, the batches, "
    "and the names of the class, the loss and the optimizer."
)


def version_changes(before: CodeRecord, now: CodeRecord) -> str:
    """Describe the libraries that differ. The same code traces differently under different versions."""
    old, new = before["versions"], now["versions"]
    return ", ".join(f"{name} {x} and {new[name]}" for name, x in old.items() if new.get(name, x) != x)


def code_difference(before: CodeRecord, now: CodeRecord) -> str | None:
    """Describe the first difference among the parts that both records have and that can be compared."""
    parts = MEASURED if version_changes(before, now) else TRACED | MEASURED
    return next((cause for part, cause in parts.items() if len({before.get(part), now.get(part)} - {None}) > 1), None)


def same_code(a: CodeRecord, b: CodeRecord) -> bool:
    """Return whether two records describe the same code.

    Across library versions, the models' outputs on fixed weights are compared instead of the traces.
    """
    if code_difference(a, b) or a["earlier"] != b["earlier"]:
        return False
    first, second = a["outputs"], b["outputs"]  # None for the built-in architecture, and empty if it was not recorded
    if first and second and version_changes(a, b):
        return outputs_agree(first, second, 1e-3)
    return (first is None) == (second is None) or {} in (first, second)
