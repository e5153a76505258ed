"""Holds the difference between two states of a classifier, so that it can be taken back and made again."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import _BY_CATEGORY


def _weights(classifier: Classifier) -> dict[str, Tensor]:
    """Returns the state's numbers by name. Tied weights, which have several names, come once."""
    names = {tensor: name for name, tensor in classifier.state_dict(keep_vars=True).items()}
    return {name: tensor for tensor, name in names.items() if tensor.is_floating_point()}


def _place(classifier: Classifier, weights: Tensor, token_ids: np.ndarray) -> Tensor | tuple[()]:
    """Indexes the part of `weights` that can change: the rows of `token_ids` in the word table, or else all."""
    if weights is classifier.encoder.word_table():
        return torch.from_numpy(token_ids).to(weights.device)
    return ()


@torch.no_grad()
def copy_weights(classifier: Classifier, token_ids: np.ndarray) -> dict[str, Tensor]:
    """Copies the weights to the CPU. The encoder must accept all tokens, of which only `token_ids` are copied."""
    return {
        name: weights[_place(classifier, weights, token_ids)].to("cpu", copy=True)
        for name, weights in _weights(classifier).items()
    }


@dataclass(frozen=True)
class WeightChange:
    token_ids: np.ndarray
    """The rows of the word table that it covers."""
    differences: dict[str, Tensor]
    """By the names in the classifier's state. They are small, so float16 loses almost nothing."""

    @classmethod
    def since(
        cls, before: dict[str, Tensor], classifier: Classifier, token_ids: np.ndarray
    ) -> "WeightChange":
        """`before` is from `copy_weights`, with the same `token_ids`."""
        after = copy_weights(classifier, token_ids)
        return cls(token_ids, {name: (after[name] - before[name]).half() for name in after})

    def apply(self, classifier: Classifier) -> None:
        self._add(classifier, 1)

    def undo(self, classifier: Classifier) -> None:
        self._add(classifier, -1)

    @torch.no_grad()
    def _add(self, classifier: Classifier, sign: int) -> None:
        for name, weights in _weights(classifier).items():
            weights[_place(classifier, weights, self.token_ids)] += sign * self.differences[name].to(weights)
        classifier.train().eval()  # drops the copies of the weights that prediction keeps

    def with_categories(self, places: Tensor) -> "WeightChange":
        """Follows `Head.with_categories`. A new category has not changed."""
        differences = dict(self.differences)
        for name in differences.keys() & {f"head.{name}" for name in _BY_CATEGORY}:
            padded = torch.cat([differences[name], torch.zeros_like(differences[name][:1])])
            differences[name] = padded[places.clamp_max(len(padded) - 1)]
        return replace(self, differences=differences)
