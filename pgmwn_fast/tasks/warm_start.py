"""`--init-from`: goes on from a trained model, on a catalogue that has changed since."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.hashing import hashes, places_in
from pgmwn_fast.data.labels import category_indices, label_key
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.splitting import family_keys
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.methods.history import RowHistory
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.record import RowRecord
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.extending import prototypes
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.ranks import Ranks

_TITLES_PER_PROTOTYPE = 16
# Chosen on validation rows, after a tenth more rows.
_EPOCHS = 2
_FEWEST_STEPS = 50
_REPLAYED_PER_NEW = 2
_LOWEST_RATE_FACTOR = 1 / 3
_FEWEST_REPLAYED = 0.05  # of the earlier rows

logger = logging.getLogger(__name__)


def step_options(settings: Settings) -> StepOptions:
    return StepOptions(settings.batch_size, settings.seed, settings.micro_batch_size, settings.cuda_graphs)


def _row_keys(data: Catalogue, rows: np.ndarray) -> np.ndarray:
    return hashes(f"{data.shown(row)}\0{label_key(data.labels[row])}".encode() for row in rows.tolist())


def _category_keys(categories: Sequence[str]) -> np.ndarray:
    return hashes(label_key(name).encode() for name in categories)


@dataclass(frozen=True)
class Start:
    """What a run takes over from an earlier one."""

    split_seed: int
    model: TrainedModel | None = None

    @classmethod
    def of(cls, settings: Settings, data: Catalogue, device: torch.device) -> "Start":
        if settings.init_from is None:
            return cls(settings.seed)
        folder, recipe = Path(settings.init_from), settings.recipe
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
        metrics = json.loads(path.read_bytes()) if (path := folder / "metrics.json").exists() else {}
        return cls(metrics.get("settings", {}).get("seed", settings.seed), model)

    @property
    def record(self) -> RowRecord | None:
        return self.model.record if self.model else None

    @property
    def trained_families(self) -> np.ndarray:
        return np.zeros(0, dtype=np.uint64) if self.record is None else self.record.families

    def warn_of_trained_rows(self, option: str, part: Catalogue | None) -> None:
        if part and self.record is not None:
            count = (places_in(self.record.keys, _row_keys(part, np.arange(len(part)))) >= 0).sum()
            if count:
                logger.warning(
                    "%s: --init-from was trained on %d of its rows, so it scores too well.", option, count
                )

    def model_for(self, data: Catalogue, categories: list[str]) -> TrainedModel:
        """The earlier model with `categories`, matched by name."""
        assert self.model is not None
        if data.queries:
            self.model.card = replace(
                self.model.card, categories=in_one_spelling(self.model.card.categories, categories)
            )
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

    def place_new_categories(self, model: TrainedModel, examples: Examples, names: Tokens) -> None:
        """Each starts at the mean of its name and some of its titles, as if it had been added."""
        assert self.model is not None
        known, head = self.model.card.categories, model.classifier.head
        new = np.flatnonzero(category_indices(model.card.categories, known) >= len(known))
        if not len(new) or not isinstance(head, CosineHead):
            return
        order = np.argsort(examples.targets, kind="stable")
        targets = examples.targets[order]
        is_early = np.arange(len(order)) - np.searchsorted(targets, targets) < _TITLES_PER_PROTOTYPE
        chosen = examples.select(order[is_early & np.isin(targets, new)])
        owner = np.searchsorted(new, np.concatenate([chosen.targets, new]))
        texts = chosen.tokens.followed_by(names.select(new))
        head.names[torch.from_numpy(new)] = prototypes(model, self.model.category_texts(), texts, owner)

    def record_after(
        self, data: Catalogue, rows: np.ndarray, categories: Sequence[str], history: RowHistory
    ) -> RowRecord:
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


class ContinuedJob(CategorizeJob):
    """Without --epochs, an epoch is the new and the relabelled rows, and twice as many of the others.

    The more rows are new, the more it is like a first run, in its epochs and its learning rates.
    """

    def __init__(
        self,
        start: Start,
        model: TrainedModel,
        data: Catalogue,
        rows: np.ndarray,
        examples: Examples,
        names: Tokens,
        settings: Settings,
        trusted: Examples | None,
        ranks: Ranks,
    ) -> None:
        """`examples` are the `rows` of `data`, and `model` is from `start.model_for`."""
        places = np.full(len(rows), -1)
        if start.record is not None:
            places = places_in(start.record.keys, _row_keys(data, rows))
        # A confirmed label was in doubt, and has had little weight.
        is_new = places < 0 if examples.is_reviewed is None else (places < 0) | examples.is_reviewed
        self._new, self._earlier = np.flatnonzero(is_new), np.flatnonzero(~is_new)
        replayed = max(
            _REPLAYED_PER_NEW * len(self._new), int(_FEWEST_REPLAYED * len(rows)), settings.batch_size
        )
        recipe = settings.recipe
        if start.record is None:
            recipe = replace(recipe.at_rate(_LOWEST_RATE_FACTOR), epochs=1, min_steps=_FEWEST_STEPS)
        else:
            logger.info("--init-from: %d training rows are new or reviewed.", len(self._new))
            recipe = recipe.at_rate(max(float(is_new.mean()) ** 0.5, _LOWEST_RATE_FACTOR))
            if _REPLAYED_PER_NEW * len(self._new) < len(self._earlier):
                recipe = replace(recipe, epochs=min(_EPOCHS, recipe.epochs), min_steps=_FEWEST_STEPS)
        super().__init__(
            model.classifier,
            examples,
            names,
            recipe,
            step_options(settings),
            trusted,
            ranks,
            keeps_names=True,
        )
        if settings.epochs is None:
            self.epoch_size = min(len(self._new) + replayed, len(rows))
        if start.record is not None:
            self._restore(start.record, places, model.card.categories)

    def epoch_rows(self, generator: np.random.Generator) -> np.ndarray:
        replayed = generator.choice(self._earlier, self.epoch_size - len(self._new), replace=False)
        return generator.permutation(np.concatenate([self._new, replayed]))

    def _restore(self, record: RowRecord, places: np.ndarray, categories: Sequence[str]) -> None:
        """The model has memorised some wrong labels by now, so only their past tells them."""
        saved = places[rows := np.flatnonzero(places >= 0)]
        likeliest = places_in(_category_keys(categories), record.category_keys)[record.categories[saved]]
        past = (
            record.visits[saved],
            record.margin_sums[saved],
            record.probabilities[saved] * (likeliest >= 0),  # -1 is a category that is gone
            likeliest.clip(min=0),
        )
        self.objective.history.restore(*map(torch.from_numpy, (rows, self._examples.targets[rows], *past)))
