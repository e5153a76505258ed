"""A checkpoint per stage of a run: one safetensors file, replaced whole or not at all."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch import Tensor

from pgmwn_fast.data.io.disk import flush_to_disk, writing_to
from pgmwn_fast.errors import UserError
from pgmwn_fast.training.ranks import ALONE, Ranks

# Where epochs are so short that saving each would take more of the run than this, some are skipped.
_LARGEST_SHARE = 0.05


class Checkpoints:
    def __init__(self, folder: Path, seconds: float, origin: str, ranks: Ranks = ALONE) -> None:
        """`origin` identifies the untrained model, of which a checkpoint holds only the part that is trained.

        All ranks hold the same state, so only the first touches the folder.
        """
        self._ranks = ranks
        self._folder, self._seconds, self._origin = folder, seconds, origin
        self._saved_at, self._saving_took = time.monotonic(), 0.0

    def is_due(self, epoch_ended: bool) -> bool:
        elapsed = time.monotonic() - self._saved_at
        is_cheap = epoch_ended and elapsed * _LARGEST_SHARE >= self._saving_took
        return self._ranks.is_first and (elapsed >= self._seconds or is_cheap)

    def _path(self, stage: str) -> Path:
        return self._folder / f"{stage.lower().replace(' ', '-')}.safetensors"

    def save(self, stage: str, state: Any) -> None:
        """`state` is made of dicts, lists, tuples, JSON's scalars and tensors of NumPy's dtypes."""
        if not self._ranks.is_first:
            return
        started, scratch = time.monotonic(), self._folder / "writing"
        tensors: dict[str, np.ndarray] = {}
        metadata = {"origin": self._origin, "state": json.dumps(_encode(state, tensors))}
        try:
            with writing_to(self._folder):
                scratch.mkdir(exist_ok=True)
                safetensors.numpy.save_file(tensors, scratch / "checkpoint", metadata)
                flush_to_disk(scratch / "checkpoint")
                (scratch / "checkpoint").replace(self._path(stage))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - started

    def load(self, stage: str) -> Any:
        """Returns what was last saved for `stage`, or None."""
        return self._ranks.from_first(lambda: self._read(stage))

    def _read(self, stage: str) -> Any:
        path = self._path(stage)
        if not path.exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                origin, state = file.metadata()["origin"], _decode(json.loads(file.metadata()["state"]), file)
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"the checkpoint {path} is damaged ({error}): delete it to redo that stage"
            ) from error
        if origin != self._origin:
            raise UserError("cannot resume: the files of --encoder have changed since the run began")
        return state


def saved_origins(folder: Path) -> Iterator[str]:
    """Yields the `origin` of each checkpoint in `folder`. Loading a damaged one will name the damage."""
    for path in folder.glob("*.safetensors"):
        with (
            suppress(KeyError, TypeError, safetensors.SafetensorError),
            safetensors.safe_open(path, "pt") as file,
        ):
            yield file.metadata()["origin"]


def _encode(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    """Returns JSON in which each container names its type, and each tensor its key in `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        # As tensors, safetensors would want a copy of each view of a flat buffer.
        tensors[key] = value.contiguous().numpy(force=True)
        return ["tensor", key]
    if isinstance(value, dict):  # as pairs, since an optimizer's keys are numbers
        return ["dict", [[key, _encode(item, tensors)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_encode(item, tensors) for item in value]]
    return value


def _decode(value: Any, file: Any) -> Any:
    match value:
        case ["tensor", key]:
            return file.get_tensor(key).clone()  # aligned like any other tensor, and free of the file
        case ["dict", pairs]:
            return {key: _decode(item, file) for key, item in pairs}
        case [kind, items]:
            return (list if kind == "list" else tuple)(_decode(item, file) for item in items)
    return value
