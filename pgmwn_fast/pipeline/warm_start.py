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
from pgmwn_fast.methods.history import RowHistory
from pgmwn_fast.models.extending import prototypes
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.record import RowRecord
from pgmwn_fast.models.saved import TrainedModel

_TITLES_PER_PROTOTYPE = 16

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
        return np.zeros(0, dtype=np.uint64) if self.record is None else self.record.families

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

    def earlier_history(self, splits: Splits, categories: Sequence[str]) -> EarlierHistory | None:
        """Looks up the training rows in the earlier model's record, if it has one."""
        record = self.record
        if record is None:
            return None
        in_record = find_keys(record.keys, _row_keys(splits.data.catalogue, splits.training_rows))
        rows = np.flatnonzero(in_record >= 0)
        saved = in_record[rows]
        likeliest = find_keys(_category_keys(categories), record.category_keys)[record.categories[saved]]
        probabilities = record.probabilities[saved] * (likeliest >= 0)  # -1 is a category that is gone
        return EarlierHistory(
            rows, record.visits[saved], record.margin_sums[saved], probabilities, likeliest.clip(min=0)
        )

    def record_after(self, splits: Splits, categories: Sequence[str], history: RowHistory) -> RowRecord:
        """Makes the record that the new model keeps for a run that starts from it."""
        data, rows = splits.data.catalogue, splits.training_rows
        texts = data.queries or data.titles
        families = family_keys((texts[row] for row in rows.tolist()), self.split_seed)
        return RowRecord(
            np.array(self.split_seed),
            np.union1d(families, self.trained_families),
            _row_keys(data, rows),
            history.visits.float().numpy(force=True),
            history.margin_sums.float().numpy(force=True),
            history.probabilities.half().numpy(force=True),
            history.categories.int().numpy(force=True),
            _category_keys(categories),
        )
