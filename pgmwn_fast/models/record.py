"""Stores what a model remembers of its training rows, for a run that starts from it: hashes, and no text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch


@dataclass(frozen=True)
class RowRecord:
    split_seed: np.ndarray
    families: np.ndarray
    """The `splitting.family_keys` of every row that this model, or one that it started from, was trained on."""
    keys: np.ndarray
    """[n] hashes of each row's text and label."""
    visits: np.ndarray
    margin_sums: np.ndarray
    probabilities: np.ndarray
    """[n, kept] of each row's likeliest categories."""
    categories: np.ndarray
    """[n, kept] indices into `category_keys`, which stay right when the model's categories change."""
    category_keys: np.ndarray

    def save(self, path: Path) -> None:
        safetensors.numpy.save_file(vars(self), path)

    @classmethod
    def load(cls, path: Path) -> "RowRecord":
        """Maps the file through torch, so that a model that only predicts never reads it."""
        return cls(**{name: tensor.numpy() for name, tensor in safetensors.torch.load_file(path).items()})
