"""The label model: a row's true category, as a softmax over a few weighted kinds of evidence.

Reviews set the weights. They also spread: the categories' means and each row's neighbours are worked out again from
the model's own beliefs, with the reviewed rows held at their true categories.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.methods.labels.beliefs import Beliefs, chunks
from pgmwn_fast.methods.labels.evidence import COSINE_SCALE, PRIOR_WEIGHTS, Evidence, Opinion, Reviews, Rows
from pgmwn_fast.methods.labels.names import NameEvidence

_GIVEN, _NAME = (list(PRIOR_WEIGHTS).index(kind) for kind in ("given label", "name"))
_REVIEW_VOTES = [place for place, kind in enumerate(PRIOR_WEIGHTS) if "reviews" in kind]
_PULL, _PULL_ON_GIVEN = 1.0, 0.1  # towards the prior, per squared unit of weight
_MOST_SLIPS, _USUAL_SLIP_LOGIT = 0.2, -1.7  # of the reviews: usually 3%
_MOST_ROUNDS = 4
_SPREAD_ELEMENTS = 8e7  # anchors x categories x rounds: thousands of categories get fewer rounds
_FOLDS = 3
_LEAST_DOUBTED_SHARE = 0.005
_FEWEST_CONFIRMED = 0.03  # of the reviews
_FEWEST_TO_CALIBRATE = 100
_FEWEST_TO_OUTVOTE_NAMES = 60
_FITTED_ELEMENTS = 2**21  # reviews x categories
_FEWEST_FITTED = 400


class LabelModel:
    """Learns from the anchors, which include the reviewed rows, and then judges any row."""

    def __init__(self, evidence: Evidence, by_names: NameEvidence, reviews: Reviews) -> None:
        """`reviews` come in a random order, and may be none."""
        self._evidence, self._reviews = evidence, reviews
        affordable = _SPREAD_ELEMENTS / (len(evidence.anchors.given) * evidence.categories)
        self._rounds = min(max(round(affordable), 1), _MOST_ROUNDS)
        first_beliefs = Beliefs.of(self._first_logits(by_names))
        self._opinion = self._held_to(first_beliefs, reviews)
        self._set_prior_weights(by_names.wrong_share)

        # A list of corrections alone would teach that no label is right.
        confirmed = int((evidence.anchors.given[reviews.places] == reviews.categories).sum())
        learns_weights = confirmed >= max(_FEWEST_CONFIRMED * len(reviews.places), 1)
        if learns_weights:
            self._learn_weights(first_beliefs)
        self.is_calibrated = learns_weights and len(reviews.places) >= _FEWEST_TO_CALIBRATE
        """Whether enough reviews have checked the probabilities for them to stand in for true labels."""
        self._opinion = self._held_to(first_beliefs, self._reviews)
        for _ in range(self._rounds):
            self._opinion = self._spread(self._opinion, self._reviews)

    def logits(self, rows: Rows) -> Iterator[tuple[slice, Tensor]]:
        """Yields one chunk's place and its logits [chunk, C] after another."""
        return self._logits(rows, self._opinion, self._reviews)

    def _logits(self, rows: Rows, opinion: Opinion, reviews: Reviews) -> Iterator[tuple[slice, Tensor]]:
        for part in chunks(len(rows.given), max(self._evidence.categories, len(reviews.places))):
            yield (
                part,
                torch.tensordot(self._weights, self._evidence.table(rows.select(part), opinion, reviews), 1),
            )

    def _held_to(self, beliefs: Beliefs, reviews: Reviews, earlier: Opinion | None = None) -> Opinion:
        places, categories, _ = reviews.select(reviews.trust > 0.5)
        return self._evidence.opinion(beliefs.with_certain(places, categories), earlier)

    def _spread(self, opinion: Opinion, reviews: Reviews) -> Opinion:
        found = self._logits(self._evidence.anchors, opinion, reviews)
        return self._held_to(Beliefs.of(logits for _, logits in found), reviews, opinion)

    def _first_logits(self, by_names: NameEvidence) -> Iterator[Tensor]:
        anchors, count = self._evidence.anchors, self._evidence.categories
        labels, prototypes, _ = self._evidence.by_labels
        for part in chunks(len(anchors.given), count):
            given = labels.select(part).dense(count)
            to_means = prototypes.cosines(anchors.vectors[part], given)
            named = (by_names.beliefs.select(part).dense(count) + 1e-3).log()
            yield 3 * given + COSINE_SCALE * to_means + (0.3 + by_names.wrong_share) * named

    def _set_prior_weights(self, wrong_share: float) -> None:
        """Gives the label the weight at which it loses on as many rows as the names say are wrong."""
        anchors = self._evidence.anchors
        self._weights = torch.tensor(list(PRIOR_WEIGHTS.values()))
        self._weights[_NAME] += wrong_share
        # Where the names have sorted the rows, a few reviews would tilt them to a few categories.
        if wrong_share:
            self._weights[_REVIEW_VOTES] *= min(len(self._reviews.places) / _FEWEST_TO_OUTVOTE_NAMES, 1) ** 2
        deficits = torch.cat(
            [
                logits.amax(1) - logits.gather(1, anchors.given[part, None].clamp_min(0))[:, 0]
                for part, logits in self._logits(anchors, self._opinion, self._reviews.select(slice(0)))
            ]
        )
        doubted = max(wrong_share, _LEAST_DOUBTED_SHARE)
        self._weights[_GIVEN] = (deficits * (anchors.given >= 0)).quantile(1 - doubted).clamp_min(1)

    def _learn_weights(self, first_beliefs: Beliefs) -> None:
        """Fits the weights and each review's trust, in turns with the spreading.

        A review that has spread comes back through its neighbours, and would seem to foretell itself. So each fold of
        the reviews is foretold from an opinion that only the other folds have shaped.
        """
        evidence, prior, entries = self._evidence, self._weights, torch.arange(len(self._reviews.places))
        fitted = entries[: max(_FITTED_ELEMENTS // evidence.categories, _FEWEST_FITTED)]
        folds = fitted.chunk(_FOLDS)
        others = [~torch.isin(entries, fold) for fold in folds]
        opinions = [self._held_to(first_beliefs, self._reviews.select(known)) for known in others]
        for round_number in range(self._rounds):
            reviews = self._reviews
            if round_number:
                pairs = zip(opinions, others, strict=True)
                opinions = [self._spread(opinion, reviews.select(known)) for opinion, known in pairs]
            tables = [
                evidence.table(evidence.anchors.select(reviews.places[fold]), opinion, reviews)
                for fold, opinion in zip(folds, opinions, strict=True)
            ]
            self._weights, trust = _fit(torch.cat(tables, dim=1), reviews.categories[fitted], prior)
            self._reviews = reviews._replace(trust=reviews.trust.index_copy(0, fitted, trust))


def _fit(table: Tensor, categories: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the likeliest weights for the evidence `table` [kinds, r, C], and the chance that each review is right.

    A reviewer slips on a share of the rows, which is fitted too, and then names any category.
    """
    start = torch.cat([prior, torch.tensor([_USUAL_SLIP_LOGIT])])
    pulls = torch.full_like(start, _PULL)
    pulls[_GIVEN] = _PULL_ON_GIVEN
    # Reviews are no random sample, so a few say less than their likelihood claims.
    pulls *= max(_FEWEST_TO_CALIBRATE / len(categories), 1) ** 2
    unknowns = start.clone().requires_grad_()

    def log_likelihoods() -> tuple[Tensor, Tensor]:
        """Returns the logarithm of each review's chance along with no slip, and in all."""
        weights, slips = unknowns[:-1], _MOST_SLIPS * unknowns[-1].sigmoid()
        logits = torch.tensordot(weights, table, 1)
        with_no_slip = (1 - slips).log() - F.cross_entropy(logits, categories, reduction="none")
        return with_no_slip, torch.logaddexp(with_no_slip, (slips / table.shape[2]).log())

    def objective(allows_slips: bool) -> Tensor:
        unknowns.grad = None
        loss = pulls @ (unknowns - start).square() - log_likelihoods()[allows_slips].sum()
        loss.backward()
        return loss

    # The first fit is convex. Without it, every review that surprises the prior could pass for a slip.
    for allows_slips in (False, True):
        optimizer = torch.optim.LBFGS([unknowns], max_iter=30, line_search_fn="strong_wolfe")
        optimizer.step(partial(objective, allows_slips))
    with_no_slip, in_all = log_likelihoods()
    return unknowns[:-1].detach(), (with_no_slip - in_all).exp().detach()
