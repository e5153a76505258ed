"""Stores what a model remembers of its rows, for a run that starts from it: hashes, and no text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch

from pgmwn_fast.models.weight_change import WeightChange

_CHANGE, _CHANGED_TOKENS = "change.", "changed_tokens"


@dataclass(frozen=True)
class RowRecord:
    split_seed: np.ndarray
    families: np.ndarray
    """The `splitting.family_keys` of the training rows of this model and of those that it started from."""
    keys: np.ndarray
    """[n] hashes of each learned row's text and label."""
    visits: np.ndarray
    margin_sums: np.ndarray
    probabilities: np.ndarray
    """[n, kept] of each row's likeliest categories."""
    categories: np.ndarray
    """[n, kept] indices into `category_keys`, which stay right when the model's categories change."""
    category_keys: np.ndarray
    held_out_families: np.ndarray
    """The family keys of the rows that only `held_out_change` has learned from."""
    held_out_change: WeightChange | None
    """What the held-out rows taught the model. With that undone, they are unseen again and can give scores."""

    def save(self, path: Path) -> None:
        arrays = dict(vars(self))
        change = arrays.pop("held_out_change")
        if change is not None:
            arrays[_CHANGED_TOKENS] = change.token_ids
            arrays |= {_CHANGE + name: tensor.numpy() for name, tensor in change.differences.items()}
        safetensors.numpy.save_file(arrays, path)

    @classmethod
    def load(cls, path: Path) -> "RowRecord":
        """Maps the file through torch, so that a model that only predicts never reads it."""
        tensors, change = safetensors.torch.load_file(path), None
        if _CHANGED_TOKENS in tensors:
            names = [name for name in tensors if name.startswith(_CHANGE)]
            differences = {name.removeprefix(_CHANGE): tensors.pop(name) for name in names}
            change = WeightChange(tensors.pop(_CHANGED_TOKENS).numpy(), differences)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        arrays.setdefault("held_out_families", np.zeros(0, dtype=np.uint64))  # format 2 has none
        return cls(**arrays, held_out_change=change)
