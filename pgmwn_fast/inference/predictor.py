"""Turns texts into probabilities and answers. Everything that predicts goes through `Predictor`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.saved import ModelCard, TrainedModel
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

    def __init__(self, model: TrainedModel) -> None:
        self.model = model

    @staticmethod
    def load(folder: Path, device_name: str | None, amp: bool) -> "Predictor":
        device = choose_device(device_name)
        model = TrainedModel.load(folder, device)
        model.classifier.precision = mixed_precision(device) if amp else None
        return Predictor(model)

    @property
    def card(self) -> ModelCard:
        return self.model.card

    def chunks(self, size: int) -> Iterator[slice]:
        """Cuts `size` rows into chunks whose probabilities take little memory."""
        step = min(max(_CHUNK_PROBABILITIES // len(self.card.categories), _FEWEST_CHUNK_ROWS), _CHUNK_ROWS)
        return (slice(start, start + step) for start in range(0, size, step))

    @torch.inference_mode()
    def encode(self, rows: Rows) -> Encoded:
        """Runs the encoder on at least one row."""
        if isinstance(rows, Encoded):
            return rows
        tokens = self.model.tokenize(rows.titles, rows.queries) if isinstance(rows, Texts) else rows
        return Encoded(tokens, self.model.classifier.embeddings(tokens))

    def combine(self, scores: Tensor, ngram_scores: Tensor | None) -> Tensor:
        """Adds the head's scores and the n-gram model's into logits [N, C], before the temperature."""
        head = self.model.classifier.head
        logits = head.scale * scores + head.shift
        return logits if ngram_scores is None else logits + self.card.ngram_weight * ngram_scores.to(logits)

    def softmax(self, logits: Tensor) -> Tensor:
        """Turns logits into calibrated probabilities."""
        return (logits / self.card.temperature).softmax(1)

    @torch.inference_mode()
    def logits(self, chunk: Rows) -> Tensor:
        """Returns the logits [N, C] of one chunk, on the model's device."""
        encoded, head, ngrams = self.encode(chunk), self.model.classifier.head, self.model.ngrams
        ngram_scores = torch.from_numpy(ngrams.scores(encoded.tokens)) if ngrams else None
        logits = self.combine(head(encoded.embeddings, head.names, None).scores, ngram_scores)
        if not logits.isfinite().all():
            raise UserError("the model's scores are not finite numbers")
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
