"""Turns texts into probabilities and answers. Everything that predicts goes through `Predictor`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.back_off import CategoryTree
from pgmwn_fast.models.saved import ModelCard, Shortcut, TrainedModel
from pgmwn_fast.training.hardware import choose_device, mixed_precision

_CHUNK_PROBABILITIES = 2**22
_CHUNK_ROWS = 4096
_FEWEST_CHUNK_ROWS = 64


@dataclass(frozen=True)
class Encoded:
    """Texts that have been through the encoder, so that scoring them again costs little."""

    tokens: Tokens
    embeddings: Tensor
    """[n, D]."""

    def __len__(self) -> int:
        return len(self.tokens)

    def select(self, rows: np.ndarray | slice) -> "Encoded":
        return Encoded(self.tokens.select(rows), self.embeddings[rows])


Rows = Texts | Tokens | Encoded
"""Texts at any stage of their way. A predictor runs only the stages that are left."""


class Answers(NamedTuple):
    """Each row's likeliest category, as an index, and its probability."""

    categories: np.ndarray
    confidences: np.ndarray


class Predictor:
    """Tokenises, encodes, scores and calibrates with one model. Any number of threads may share it."""

    def __init__(self, model: TrainedModel, shortcut: Shortcut | None = None) -> None:
        self.model, self._shortcut = model, shortcut

    @staticmethod
    def load(folder: Path, device_name: str | None, amp: bool, fast: bool = False) -> "Predictor":
        """Opens a model. With `fast`, it takes its shortcut, and the encoder runs as under `amp` with int8 products."""
        device = choose_device(device_name)
        model = TrainedModel.load(folder, device)
        model.classifier.encoder.int8 = fast
        if amp or fast:
            model.classifier.precision = mixed_precision(device)
        return Predictor(model, model.card.shortcut if fast else None)

    @property
    def card(self) -> ModelCard:
        return self.model.card

    @cached_property
    def tree(self) -> CategoryTree:
        return CategoryTree(self.card.categories, self.card.reading)

    @property
    def confidence_limits(self) -> Mapping[str, float]:
        return (self._shortcut or self.card).confidence_limits

    @property
    def parent_limits(self) -> Mapping[str, float]:
        limits = (self._shortcut or self.card).parent_limits
        if limits is None:
            raise UserError(
                "the model has no limits for backing off, which come from validation rows: "
                "train it again, or give the command labelled rows as --valid"
            )
        return limits

    def chunks(self, size: int) -> Iterator[slice]:
        """Cuts `size` rows into chunks whose probabilities take little memory."""
        step = min(max(_CHUNK_PROBABILITIES // len(self.card.categories), _FEWEST_CHUNK_ROWS), _CHUNK_ROWS)
        return (slice(start, start + step) for start in range(0, size, step))

    @torch.inference_mode()
    def encode(self, rows: Rows) -> Encoded:
        """Runs the encoder on at least one row."""
        if isinstance(rows, Encoded):
            return rows
        tokens = self._tokens(rows)
        return Encoded(tokens, self.model.classifier.embeddings(tokens))

    def _tokens(self, rows: Rows) -> Tokens:
        if isinstance(rows, Texts):
            return self.model.tokenize_rows(rows)
        return rows.tokens if isinstance(rows, Encoded) else rows

    def combine(self, scores: Tensor, ngram_scores: Tensor | None) -> Tensor:
        """Adds the head's scores and the n-gram model's into logits [N, C], before the temperature."""
        head = self.model.classifier.head
        logits = head.scale * scores + head.shift
        return logits if ngram_scores is None else logits + self.card.ngram_weight * ngram_scores.to(logits)

    def softmax(self, logits: Tensor) -> Tensor:
        """Turns logits into calibrated probabilities."""
        return (logits / self.card.temperature).softmax(1)

    @torch.inference_mode()
    def logits(self, chunk: Rows, hidden: np.ndarray | None = None) -> Tensor:
        """Returns the logits [N, C] of one chunk, on the model's device.

        `hidden` [N] names a category that each row is scored without, or -1.
        """
        if self._shortcut is None:
            encoded = self.encode(chunk)  # first, so that a GPU is at work while the host scores the n-grams
            logits = self._full_logits(encoded, self.ngram_scores(encoded.tokens))
        else:
            logits = self._with_shortcut(self._shortcut, chunk, hidden)
        if not logits.isfinite().all():
            raise UserError("the model's scores are not finite numbers")
        return hide(logits, hidden)

    def ngram_scores(self, tokens: Tokens) -> Tensor | None:
        return torch.from_numpy(self.model.ngrams.scores(tokens)) if self.model.ngrams else None

    def _full_logits(self, encoded: Encoded, ngram_scores: Tensor | None) -> Tensor:
        head = self.model.classifier.head
        return self.combine(head(encoded.embeddings, head.names, None).scores, ngram_scores)

    def _with_shortcut(self, shortcut: Shortcut, chunk: Rows, hidden: np.ndarray | None) -> Tensor:
        rows = chunk if isinstance(chunk, Encoded) else self._tokens(chunk)
        ngram_scores = self.ngram_scores(self._tokens(rows))
        assert ngram_scores is not None
        logits = (shortcut.scale * ngram_scores).to(self.model.classifier.head.names)
        margins, _ = leaders(ngram_scores, hidden)
        unsure = np.flatnonzero(margins < shortcut.min_margin)
        if len(unsure):
            places = torch.from_numpy(unsure)
            logits[places] = self._full_logits(self.encode(rows.select(unsure)), ngram_scores[places])
        return logits

    def chunk_probabilities(self, chunk: Rows) -> Tensor:
        """Returns the probabilities [N, C] of one chunk, on the CPU."""
        return self.softmax(self.logits(chunk)).cpu()

    def probabilities(self, rows: Rows) -> Iterator[tuple[slice, Tensor]]:
        """Yields one chunk's place and probabilities after another."""
        for chunk in self.chunks(len(rows)):
            yield chunk, self.chunk_probabilities(rows.select(chunk))

    def answers(self, rows: Rows) -> Answers:
        # Filled in place: small results kept between the large chunks would fragment the heap by a gigabyte.
        answers = Answers(np.empty(len(rows), np.int64), np.empty(len(rows), np.float32))
        for chunk, probabilities in self.probabilities(rows):
            answers.confidences[chunk], answers.categories[chunk] = probabilities.max(1)
        return answers


def hide(scores: Tensor, hidden: np.ndarray | None) -> Tensor:
    """Sets each row's score for its `hidden` category to minus infinity. -1 hides none."""
    if hidden is None:
        return scores
    categories = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(categories == torch.from_numpy(hidden[:, None]).to(scores.device), -torch.inf)


def leaders(scores: Tensor, hidden: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns by how much each row's best score leads its second, and the category of the best."""
    best, categories = hide(scores, hidden).topk(2)
    return (best[:, 0] - best[:, 1]).numpy(), categories[:, 0].numpy()
