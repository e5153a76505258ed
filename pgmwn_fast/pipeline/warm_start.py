"""Carries an earlier model's weights, split and history over to a run on a catalogue that has changed."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.hashing import find_keys, hashes
from pgmwn_fast.data.labels import category_indices, label_key
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.splits import Splits
from pgmwn_fast.data.splitting import Inputs, family_keys
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.continued import EarlierHistory
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.models.extending import prototypes
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.record import RowRecord
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.models.weight_change import WeightChange

_TITLES_PER_PROTOTYPE = 16
_NO_KEYS = np.zeros(0, dtype=np.uint64)

logger = logging.getLogger(__name__)


def _row_keys(data: Catalogue, rows: np.ndarray) -> np.ndarray:
    return hashes(f"{data.shown(row)}\0{label_key(data.labels[row])}".encode() for row in rows.tolist())


def _category_keys(categories: Sequence[str]) -> np.ndarray:
    return hashes(label_key(name).encode() for name in categories)


@dataclass(frozen=True)
class WarmStart:
    """What a run takes over from an earlier one. A first run has no `model`, and takes over nothing."""

    split_seed: int
    model: TrainedModel | None = None

    @classmethod
    def of(cls, config: TrainConfig, data: Catalogue, device: torch.device) -> "WarmStart":
        folder, recipe = config.init_from, config.chosen_recipe
        if folder is None:
            return cls(config.seed)
        model = TrainedModel.load(folder, device)
        if model.card.reading.has_queries != data.reading.has_queries:
            raise UserError(f"--init-from {folder} was trained for another --task")
        if (model.card.head, model.card.pooling) != (recipe.head, recipe.pooling):
            raise UserError(
                f"--init-from {folder} has the {model.card.head!r} head on {model.card.pooling!r} pooling, and this "
                f"run {recipe.head!r} on {recipe.pooling!r}: give the --recipe and --method that it was trained with"
            )
        if model.record is not None:
            return cls(int(model.record.split_seed), model)
        logger.warning(
            "%s has no record of its rows. They keep their side of the split if new ones were only appended, "
            "but the audit will miss wrong labels that it has memorised.",
            folder,
        )
        path = folder / "metrics.json"
        metrics = json.loads(path.read_bytes()) if path.exists() else {}
        return cls(metrics.get("settings", {}).get("seed", config.seed), model)

    @property
    def record(self) -> RowRecord | None:
        return self.model.record if self.model else None

    @property
    def trained_families(self) -> np.ndarray:
        return _NO_KEYS if self.record is None else self.record.families

    def warn_of_trained_rows(self, inputs: Inputs) -> None:
        for name, part in (("--valid", inputs.valid), ("--test", inputs.test)):
            if part and self.record is not None:
                count = (find_keys(self.record.keys, _row_keys(part, np.arange(len(part)))) >= 0).sum()
                if count:
                    message = "%s: --init-from was trained on %d of its rows, so it scores too well."
                    logger.warning(message, name, count)

    def model_for(self, data: Catalogue, categories: list[str]) -> TrainedModel:
        """Returns the earlier model with `categories`, which are matched by name."""
        assert self.model is not None
        if data.queries:
            respelled = in_one_spelling(self.model.card.categories, categories)
            self.model.card = replace(self.model.card, categories=respelled)
        earlier = self.model.card.categories
        kept = int((category_indices(categories, earlier) < len(earlier)).sum())
        logger.log(
            logging.INFO if kept else logging.WARNING,
            "--init-from: %d categories are kept, %d are new and %d are gone.",
            kept,
            len(categories) - kept,
            len(earlier) - kept,
        )
        return self.model.with_categories(categories)

    def place_new_categories(self, model: TrainedModel, splits: Splits) -> None:
        """Starts each new category at the mean of its name and its first titles, as if it had been added."""
        head = model.classifier.head
        if self.model is None or not isinstance(head, CosineHead):
            return
        known = self.model.card.categories
        new = np.flatnonzero(category_indices(model.card.categories, known) >= len(known))
        if not len(new):
            return
        rows = splits.training_rows[np.argsort(splits.data.targets[splits.training_rows], kind="stable")]
        targets = splits.data.targets[rows]
        rank_in_category = np.arange(len(rows)) - np.searchsorted(targets, targets)
        is_chosen = (rank_in_category < _TITLES_PER_PROTOTYPE) & np.isin(targets, new)
        owner = np.searchsorted(new, np.concatenate([targets[is_chosen], new]))
        texts = splits.data.tokens.select(rows[is_chosen]).followed_by(splits.names.select(new))
        head.names[torch.from_numpy(new)] = prototypes(model, self.model.category_texts(), texts, owner)

    def _places_in_record(self, splits: Splits, rows: np.ndarray) -> np.ndarray:
        """Finds `rows` of the main file in the earlier model's record. A row that it lacks gets -1."""
        if self.record is None:
            return np.full(len(rows), -1)
        return find_keys(self.record.keys, _row_keys(splits.data.catalogue, rows))

    def is_new(self, splits: Splits, rows: np.ndarray) -> np.ndarray:
        """Tells which of `rows` the earlier model has not learned, or has learned before they were reviewed."""
        is_new, reviewed = self._places_in_record(splits, rows) < 0, splits.data.catalogue.reviewed
        return is_new if reviewed is None else is_new | np.array(reviewed)[rows]

    def earlier_history(
        self, splits: Splits, categories: Sequence[str], is_replaced: np.ndarray
    ) -> EarlierHistory | None:
        """Looks up the training rows in the earlier record, if there is one. Those with a replaced label are new."""
        record = self.record
        if record is None:
            return None
        saved = np.where(is_replaced, -1, self._places_in_record(splits, splits.training_rows))
        likeliest = find_keys(_category_keys(categories), record.category_keys)[record.categories[saved]]
        probabilities = record.probabilities[saved] * (likeliest >= 0)  # -1 is a category that is gone
        past = PastVisits(
            record.visits[saved], record.margin_sums[saved], probabilities, likeliest.clip(min=0)
        )
        for column in past:
            column[saved < 0] = 0
        return EarlierHistory(saved >= 0, past)

    def record_after(
        self, splits: Splits, categories: Sequence[str], past: PastVisits, change: WeightChange | None
    ) -> RowRecord:
        """Makes the record that the new model keeps for a run that starts from it. `past` covers the main file."""
        data = splits.data.catalogue
        texts = data.queries or data.titles

        def families(rows: np.ndarray, earlier: np.ndarray) -> np.ndarray:
            return np.union1d(family_keys((texts[row] for row in rows.tolist()), self.split_seed), earlier)

        trained = families(splits.training_rows, self.trained_families)
        held_out = families(splits.held_out_rows, self.record.held_out_families if self.record else _NO_KEYS)
        if change is None:  # what the earlier model's held-out rows taught can no longer be taken back
            trained, held_out = np.union1d(trained, held_out), _NO_KEYS
        past = past.select(splits.learned_rows)
        return RowRecord(
            np.array(self.split_seed),
            trained,
            _row_keys(data, splits.learned_rows),
            past.visits.astype(np.float32),
            past.margin_sums.astype(np.float32),
            past.probabilities.astype(np.float16),
            past.categories.astype(np.int32),
            _category_keys(categories),
            held_out,
            change,
        )
