"""Our checkpoint: a folder of safetensors and JSON with checksums. docs/checkpoints.md specifies it."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from minillm.checkpoint import Checkpoint
from minillm.errors import RunError, UsageError, require
from minillm.model.config import FutureConfig, ModelConfig
from minillm.model.weights import Weights, assemble, weights_of
from minillm.text.tokenizer import Tokenizer

FORMAT = 1
HEADER, WEIGHTS, OPTIMIZER, VOCABULARY = "checkpoint.json", "weights.safetensors", "optimizer.safetensors", "vocab.json"
CHECKSUMS = "SHA256SUMS"


class DamagedError(UsageError):
    def __init__(self, file: Path):
        others = sorted(str(path) for path in file.parent.parent.glob("step-*") if path != file.parent)
        super().__init__(f"{file} is damaged or missing. Restore it, or open {' or '.join(others) or 'another model'}.")
        self.file = file


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, then renames it to `path`, which is therefore either whole or absent."""
    vacant = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    require(vacant, f"{path} already exists and would be overwritten. Choose a new folder.")
    path = path.resolve()
    aside = path.with_name(f".{path.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        for written in *aside.iterdir(), aside:
            sync(written)
        aside.rename(path)
        sync(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"Could not write {path}: {error}. Nothing earlier is lost; free some space and retry."
        ) from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def write_arrays(file: Path, arrays: Weights, metadata: dict[str, str] | None = None) -> None:
    rounded = any(array.dtype == "bfloat16" for array in arrays.values())
    require(not rounded, "This model was rounded on loading. Load it with dtype='float32' to save or export it.")
    # safetensors would scramble an array in any other order.
    contiguous = {name: np.asarray(array, np.float32, order="C") for name, array in arrays.items()}
    safetensors.numpy.save_file(contiguous, file, metadata)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def write_json(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=1, default=np.generic.item) + "\n")


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {file.name}\n"


def write(checkpoint: Checkpoint, path: Path, optimizer: Weights | None = None, training: dict | None = None) -> None:
    model = {name: value for name, value in asdict(checkpoint.model.config).items() if name not in ("dtype", "remat")}
    header = {"format": FORMAT, "step": checkpoint.step, "tokens_trained": checkpoint.tokens_trained, "model": model}
    with new_folder(path) as folder:
        write_json(folder / HEADER, header | {"training": training})
        write_json(folder / VOCABULARY, checkpoint.tokenizer.vocabulary)
        write_arrays(folder / WEIGHTS, weights_of(checkpoint.model))
        if optimizer is not None:
            write_arrays(folder / OPTIMIZER, optimizer)
        (folder / CHECKSUMS).write_text("".join(map(_checksum, sorted(folder.iterdir()))))


def verified(file: Path) -> Path:
    if not (checksums := file.with_name(CHECKSUMS)).is_file():
        raise DamagedError(checksums)
    if not file.is_file() or _checksum(file).encode() not in checksums.read_bytes():
        raise DamagedError(file)
    return file


def read_header(path: Path) -> dict[str, Any]:
    header = json.loads(verified(path / HEADER).read_bytes())
    require(header["format"] <= FORMAT, f"{path} has format {header['format']}, from a later minillm. Upgrade.")
    return header


def read_optimizer(path: Path) -> Weights:
    return safetensors.numpy.load_file(verified(path / OPTIMIZER))


def read(path: Path) -> Checkpoint:
    header = read_header(path)
    future = header["model"]["future"]
    config = ModelConfig(**header["model"] | {"future": future and FutureConfig(**future)})
    tokenizer = Tokenizer.from_vocabulary(json.loads(verified(path / VOCABULARY).read_bytes()))
    model = assemble(config, safetensors.numpy.load_file(verified(path / WEIGHTS)))
    return Checkpoint(model, tokenizer, header["step"], header["tokens_trained"])


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """Newest first."""
    numbers = (path.name.removeprefix("step-") for path in run.glob("step-*"))
    return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)
