"""Logs a stage's loss and scores for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path


class Curves:
    def __init__(self, folder: str | None, stage: str, first_step: int) -> None:
        """With no `folder`, nothing is logged."""
        self._writer = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter  # an optional dependency

            # Points that an interrupted run logged after its checkpoint are dropped.
            self._writer = SummaryWriter(str(Path(folder, stage)), purge_step=first_step + 1)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
