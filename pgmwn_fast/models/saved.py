"""Holds a trained model with all that prediction needs, and saves and opens its folder."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from pgmwn_fast.data.fields import tokenize_fields
from pgmwn_fast.data.labels import category_indices, category_texts
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import Tokens, tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.encoder import GeneralEncoder, Pooling
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.loading import load_encoder, quiet_transformers
from pgmwn_fast.models.ngrams import NgramModel
from pgmwn_fast.models.record import RowRecord
from pgmwn_fast.models.weight_change import WeightChange

FORMAT_VERSION = 3
"""Format 1 lacks the confidence limits and the record of rows. Format 2 has not learned its held-out rows."""


@dataclass(frozen=True)
class Shortcut:
    """Lets the n-gram model alone answer the rows that it is sure of. `inference.shortcut` chooses the numbers."""

    min_margin: float
    """By how much its best score must lead the second."""
    scale: float
    """Turns its scores into logits, before the model's temperature."""
    confidence_limits: Mapping[str, float] = field(default_factory=dict)
    """They replace the model's own while the shortcut is taken."""
    parent_limits: Mapping[str, float] | None = None


@dataclass(frozen=True)
class ModelCard:
    """What `model.json` holds beside `format_version`."""

    head: str
    pooling: Pooling
    max_tokens: int
    reading: Reading
    categories: Sequence[str]
    ngram_weight: float = 0.0
    temperature: float = 1.0
    confidence_limits: Mapping[str, float] = field(default_factory=dict)
    """From the validation rows. See `inference.acceptance`."""
    has_record: bool = False
    """Whether `rows.safetensors` is this model's. A model saved over another can lie beside that one's files."""
    # The repr is what --resume compares, so it has the same fields in every release.
    shortcut: Shortcut | None = field(default=None, repr=False)
    parent_limits: Mapping[str, float] | None = field(default=None, repr=False)
    """For backing off to a parent, from the validation rows. See `inference.back_off`."""
    is_padded: bool = field(default=False, repr=False)
    """Whether the encoder takes the general path in any case. The record names the weights as that path does."""


@dataclass
class TrainedModel:
    classifier: Classifier
    tokenizer: Any
    card: ModelCard
    ngrams: NgramModel | None = None
    record: RowRecord | None = None

    @property
    def held_out_change(self) -> WeightChange | None:
        return self.record.held_out_change if self.record else None

    def run_padded(self) -> None:
        """Moves the encoder to the general path."""
        classifier = self.classifier
        padded = GeneralEncoder(classifier.encoder.to_transformers(), self.card.pooling)
        classifier.encoder = padded.to(classifier.device).train(classifier.training)
        self.card = replace(self.card, is_padded=True)

    def category_texts(self) -> list[str]:
        return category_texts(self.card.categories, self.card.reading)

    def with_categories(self, categories: Sequence[str]) -> "TrainedModel":
        """Returns a model with other categories, which shares the encoder and has no n-gram model or shortcut.

        The head keeps what it has learned of the categories that it knows by name.
        """
        places = torch.from_numpy(category_indices(categories, self.card.categories))
        classifier = Classifier(self.classifier.encoder, self.classifier.head.with_categories(places))
        classifier.precision = self.classifier.precision
        card, record = replace(self.card, categories=categories, shortcut=None), self.record
        if record is not None and record.held_out_change is not None:
            record = replace(record, held_out_change=record.held_out_change.with_categories(places))
        return replace(self, classifier=classifier, card=card, ngrams=None, record=record)

    def tokenize(self, texts: Sequence[str], queries: Sequence[str] | None = None) -> Tokens:
        return tokenize(self.tokenizer, texts, self.card.max_tokens, queries)

    def tokenize_rows(self, rows: Texts) -> Tokens:
        if rows.fields and self.card.reading.detail_columns:
            return tokenize_fields(rows.fields, self.card.max_tokens, partial(tokenize, self.tokenizer))
        return self.tokenize(rows.titles, rows.queries)

    def save(self, folder: Path) -> None:
        model = self.classifier.encoder.to_transformers()
        with quiet_transformers():
            model.save_pretrained(folder / "encoder", state_dict=_unshared(model.state_dict()))
            self.tokenizer.save_pretrained(folder / "encoder")
        safetensors.torch.save_file(_unshared(self.classifier.head.state_dict()), folder / "head.safetensors")
        if self.ngrams is not None:
            safetensors.numpy.save_file(self.ngrams.to_arrays(), folder / "ngrams.safetensors")
        if self.record is not None:
            self.record.save(folder / "rows.safetensors")
        card = {"format_version": FORMAT_VERSION, **asdict(self.card), "has_record": self.record is not None}
        (folder / "model.json").write_text(json.dumps(card, indent=2, ensure_ascii=False), encoding="utf-8")
        # safetensors writes for the owner alone, whatever the umask.
        for path in [*folder.glob("*.safetensors"), *folder.glob("encoder/*.safetensors")]:
            shutil.copymode(folder / "model.json", path)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "TrainedModel":
        card = read_card(folder)
        with _naming_damage(folder):
            encoder, tokenizer = load_encoder(str((folder / "encoder").absolute()), card.pooling)
            head = HEADS[card.head](len(card.categories), encoder.width)
            head.load_state_dict(safetensors.torch.load_file(folder / "head.safetensors"))
            ngrams = None
            if card.ngram_weight:
                ngrams = NgramModel.from_arrays(safetensors.numpy.load_file(folder / "ngrams.safetensors"))
            record = RowRecord.load(folder / "rows.safetensors") if card.has_record else None
        model = cls(Classifier(encoder, head).to(device).eval(), tokenizer, card, ngrams, record)
        if card.is_padded:
            model.run_padded()
        return model


def read_card(folder: Path) -> ModelCard:
    if not (folder / "model.json").is_file():
        raise UserError(f"{folder} is not a model: it has no model.json. Give the --out folder of a run")
    with _naming_damage(folder):
        fields = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        version = fields.pop("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade pgmwn_fast"
            )
        shortcut = Shortcut(**fields["shortcut"]) if fields.get("shortcut") else None
        return ModelCard(**fields | {"reading": Reading(**fields["reading"]), "shortcut": shortcut})


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"the model in {folder} is damaged: {type(error).__name__}: {error}") from error


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies each tensor to the CPU, since safetensors refuses views of one flat buffer."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
