"""Writing a run's metrics as TensorBoard events."""

from pathlib import Path
from types import ModuleType

from minillm.errors import import_extra


def tensorboardx() -> ModuleType:
    return import_extra("tensorboardX", "tensorboard", "--tensorboard needs")


class Events:
    def __init__(self, folder: Path, rows: list[dict[str, float]]):
        """Rewrite all the events. An event file cannot be rewound, so a resumed run would otherwise repeat steps."""
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self.writer = tensorboardx().SummaryWriter(str(folder.resolve()), flush_secs=10)
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                self.writer.add_scalar(name, value, row["step"])
