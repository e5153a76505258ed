"""Runs the label model before training, if there are reviews or the category names contradict many labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.splits import Split, Splits
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.methods.labels.evidence import Evidence, Reviews, Rows
from pgmwn_fast.methods.labels.model import LabelModel
from pgmwn_fast.methods.labels.names import name_evidence
from pgmwn_fast.methods.labels.space import Space
from pgmwn_fast.methods.labels.verdict import Verdict
from pgmwn_fast.pipeline.survey import Survey
from pgmwn_fast.training.ranks import Ranks

_ROWS_TO_TRY_NAMES = 2000
_ANCHORS = 16_000
_MOST_REVIEWS = 5000  # further ones correct their own rows, and spread no further than other labels
_ROWS_AT_ONCE = 8192
# A --valid file in which the label model doubts less than this times the training rows' share has been checked.
_CHECKED_RATIO = 0.6

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Relabelling:
    verdict: Verdict
    """On every row of the main file."""
    is_calibrated: bool
    likeliest: Splits
    """The run's rows with their likeliest categories as targets, to train on and to choose an epoch."""
    drawn: Splits | None
    """The run's rows with stand-ins for the true labels of those that are scored, if the model is calibrated."""
    first_visits: PastVisits
    anchor_rows: np.ndarray
    summary: dict[str, Any]


class Relabeller:
    """Every rank fits the same label model, and judges a share of the rows."""

    def __init__(
        self, survey: Survey, categories: Sequence[str], splits: Splits, ranks: Ranks, is_pretrained: bool
    ) -> None:
        """Names can overrule labels only while the encoder `is_pretrained`, and has not learned from the labels."""
        self._survey, self._splits, self._ranks, self._is_pretrained = survey, splits, ranks, is_pretrained

        data, self._count = splits.data.catalogue, len(splits.names)
        self._reviewed = np.flatnonzero(data.reviewed or [])
        self.given = splits.data.targets.copy()
        """Each row's category before any review, or -1."""
        if data.labels_before_review is not None:
            before = [data.labels_before_review[row] for row in self._reviewed]
            self.given[self._reviewed] = category_indices(before, categories)
            self.given[self.given >= self._count] = -1

    def has_evidence(self) -> bool:
        """Tells whether there are reviews, or else tries the names on a sample."""
        if len(self._reviewed) or not self._is_pretrained:
            return len(self._reviewed) > 0
        rows = self._survey.shuffled[:_ROWS_TO_TRY_NAMES]
        _, vectors, names = self._survey.space_of(rows)
        return self._ranks.any(
            name_evidence(vectors, torch.from_numpy(self.given[rows]), names).wrong_share > 0
        )

    def run(self) -> Relabelling:
        splits, data = self._splits, self._splits.data
        reviewed = self._survey.generator.permutation(self._reviewed)[:_MOST_REVIEWS]
        sample = self._survey.sample(_ANCHORS)
        anchor_rows = np.concatenate([reviewed, sample[~np.isin(sample, reviewed)]])
        space, vectors, names = self._survey.space_of(anchor_rows)
        given, places = torch.from_numpy(self.given[anchor_rows]), torch.arange(len(anchor_rows))
        anchors, by_names = Rows.near(vectors, vectors, given, places), name_evidence(vectors, given, names)
        if not self._is_pretrained:
            by_names = by_names._replace(wrong_share=0.0)
        true_categories = torch.from_numpy(data.targets[reviewed])
        reviews = Reviews(places[: len(reviewed)], true_categories, torch.ones(len(reviewed)))
        label_model = LabelModel(Evidence(anchors, names), by_names, reviews)

        verdict = self._judge(label_model, space, anchors, data, anchor_rows)
        verdict.keep(self._reviewed, data.targets[self._reviewed])
        targets = verdict.targets(data.targets, splits.training_rows)
        is_replaced = targets != data.targets
        message = "By %d reviews and the category names, %d rows are trained under another category."
        logger.info(message, len(self._reviewed), is_replaced.sum())

        def of_part(part: Split | None, labels: np.ndarray) -> Any:
            if not (part and part.is_held_out):
                return part
            rows = np.searchsorted(data.catalogue.row_numbers, part.catalogue.row_numbers)
            return replace(part, targets=labels[rows])

        likeliest = replace(splits, data=replace(data, targets=targets), valid=of_part(splits.valid, targets))
        drawn = replace(
            splits, valid=of_part(splits.valid, verdict.drawn), test=of_part(splits.test, verdict.drawn)
        )
        if splits.valid and not splits.valid.is_held_out:
            of_valid = self._judge(label_model, space, anchors, splits.valid, anchor_rows[:0])
            if np.mean(of_valid.label_margins < 0) >= _CHECKED_RATIO * np.mean(verdict.label_margins < 0):
                likeliest = replace(likeliest, valid=replace(splits.valid, targets=of_valid.categories[:, 0]))
                drawn = replace(drawn, valid=replace(splits.valid, targets=of_valid.drawn))

        is_calibrated = label_model.is_calibrated
        return Relabelling(
            verdict,
            is_calibrated,
            likeliest,
            drawn if is_calibrated else None,
            verdict.as_first_visits(data.targets, targets, is_calibrated),
            anchor_rows,
            {"reviews": len(self._reviewed), "relabelled_rows": int(is_replaced.sum())},
        )

    def _judge(
        self, label_model: LabelModel, space: Space, anchors: Rows, split: Split, anchor_rows: np.ndarray
    ) -> Verdict:
        """Judges the rows of `split`. The anchors are its `anchor_rows`, if it has any."""
        verdict = Verdict.empty(len(split), self._count)
        labels = split.targets.clip(max=self._count - 1)
        generator = torch.Generator().manual_seed(int(self._survey.generator.integers(2**62)))

        def fill(numbers: np.ndarray, rows: Rows) -> None:
            shares_label = anchors.given[rows.neighbours] == rows.given[:, None]
            verdict.label_support[numbers] = (shares_label * rows.neighbour_shares).sum(1).numpy()
            for part, logits in label_model.logits(rows):
                verdict.fill(numbers[part], logits, torch.from_numpy(labels[numbers[part]]), generator)

        share = self._ranks.share(len(anchor_rows))
        fill(anchor_rows[share], anchors.select(share))
        others = np.delete(np.arange(len(split)), anchor_rows)
        others = others[self._ranks.share(len(others))]
        for start in range(0, len(others), _ROWS_AT_ONCE):
            numbers = others[start : start + _ROWS_AT_ONCE]
            tokens, no_places = split.tokens.select(numbers), torch.full((len(numbers),), -1)
            vectors = space.titles(self._survey.embeddings(tokens), tokens)
            fill(numbers, Rows.near(anchors.vectors, vectors, torch.from_numpy(labels[numbers]), no_places))
        verdict = Verdict(*map(self._ranks.summed, verdict))
        unknown = np.flatnonzero(split.targets >= self._count)
        verdict.keep(unknown, split.targets[unknown])
        return verdict
