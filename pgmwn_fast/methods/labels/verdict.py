"""Turns the label model's logits into the labels to train on, and carries its opinion into the audit."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.methods.history import KEPT_CATEGORIES, PastVisits
from pgmwn_fast.ops._weighting.history import label_margins

_SHARE_IN_SUSPICION = 0.75  # the rest is the network's, which finds random flips and misses groups
_LARGEST_MARGIN = 30.0
_LONE_SUPPORT = 0.05
_SCATTERED_SHARE = 2 / 3  # of the doubted labels are lone: 0.92 under random flips, and up to 0.36 in groups


class Verdict(NamedTuple):
    """What the label model makes of labelled rows, one entry each."""

    label_margins: np.ndarray
    """The logit of the row's label less the best other one."""
    probabilities: np.ndarray
    """[n, kept] of the likeliest categories, largest first."""
    categories: np.ndarray
    drawn: np.ndarray
    """A category drawn by its probability. Such labels are as hard to match as the true ones would be."""
    label_support: np.ndarray
    """The share of the row's neighbours that have its label."""

    @classmethod
    def empty(cls, rows: int, categories: int) -> "Verdict":
        top = rows, min(KEPT_CATEGORIES, categories)
        return cls(
            np.zeros(rows),
            np.zeros(top, np.float32),
            np.zeros(top, np.int64),
            np.zeros(rows, np.int64),
            np.zeros(rows),
        )

    def fill(self, rows: np.ndarray, logits: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        probabilities = logits.softmax(1)
        top = probabilities.topk(self.categories.shape[1])
        self.label_margins[rows] = label_margins(logits, labels).numpy()
        self.probabilities[rows], self.categories[rows] = top.values.numpy(), top.indices.numpy()
        self.drawn[rows] = torch.multinomial(probabilities, 1, generator=generator)[:, 0].numpy()

    def keep(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Makes the `labels` of these rows certain."""
        self.label_margins[rows], self.probabilities[rows] = _LARGEST_MARGIN, 0
        self.probabilities[rows, 0], self.categories[rows, 0], self.drawn[rows] = 1, labels, labels

    def is_scattered(self, labels: np.ndarray) -> bool:
        """Tells whether the wrong labels are mostly lone ones, as random flips are.

        The network finds those by itself. A near miss in their place it would not find, and would learn.
        """
        is_doubted = self.categories[:, 0] != labels
        return (self.label_support[is_doubted] < _LONE_SUPPORT).sum() > _SCATTERED_SHARE * is_doubted.sum()

    def targets(self, labels: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
        """Returns the likeliest categories. One that would lose all its training rows keeps the best of them.

        If the wrong labels are scattered, the lone ones stay.
        """
        stays = (self.label_support < _LONE_SUPPORT) & self.is_scattered(labels)
        targets = np.where(stays, labels, self.categories[:, 0])
        while True:
            orphans = training_rows[~np.isin(labels[training_rows], targets[training_rows])]
            if not len(orphans):
                return targets
            orphans = orphans[np.argsort(-self.label_margins[orphans], kind="stable")]
            kept = orphans[np.unique(labels[orphans], return_index=True)[1]]
            targets[kept] = labels[kept]

    def as_first_visits(self, labels: np.ndarray, targets: np.ndarray, is_calibrated: bool) -> PastVisits:
        """Starts the rows' histories, from which training takes their weights and soft labels.

        Uncalibrated, the label model trusts labels by default, and that must not outvote what the network finds. So
        only the rows that it doubts get a visit, and if those are scattered, only those that it replaces.
        """
        of_best = logit(self.probabilities[:, 0].astype(float)).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN)
        margins = np.where(targets == labels, self.label_margins, of_best)
        visits = ((self.label_margins < 0) | is_calibrated) & (self.label_margins < _LARGEST_MARGIN)
        if self.is_scattered(labels):
            visits &= targets != labels
        return PastVisits(
            visits.astype(np.float32),
            (visits * margins).astype(np.float32),
            self.probabilities * visits[:, None],
            self.categories,
        )

    def of_given_labels(
        self, audit: Audit, past: PastVisits, is_replaced: np.ndarray, is_calibrated: bool
    ) -> tuple[Audit, PastVisits]:
        """Turns the audit and the past of the labels that were trained on into those of the given labels."""
        margins = -logit(audit.suspicions).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN)
        # The new label's lead over its best rival is at most its lead over the given label.
        margins = np.where(is_replaced, -margins.clip(min=0), margins)
        share = _SHARE_IN_SUSPICION * (is_replaced | is_calibrated)
        margins += share * (self.label_margins - margins)
        audit = Audit(
            audit.weights * ~is_replaced, expit(-margins) * (audit.suspicions > 0), audit.suggestions
        )
        return audit, past._replace(
            margin_sums=np.where(is_replaced, margins * past.visits, past.margin_sums)
        )
