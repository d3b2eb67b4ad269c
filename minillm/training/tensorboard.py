"""A run's metrics for TensorBoard."""

from pathlib import Path
from types import ModuleType

from minillm.errors import import_extra


def tensorboardx() -> ModuleType:
    return import_extra("tensorboardX", "tensorboard", "--tensorboard needs")


class Events:
    def __init__(self, folder: Path, rows: list[dict[str, float]]):
        """Events cannot be taken back, so after a resume they are written anew, and no step stands twice."""
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self.writer = tensorboardx().SummaryWriter(str(folder.resolve()), flush_secs=10)
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                self.writer.add_scalar(name, value, row["step"])
