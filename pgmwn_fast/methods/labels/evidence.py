"""Works out how much each kind of evidence speaks for each category of a row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.methods.labels.beliefs import Beliefs, Prototypes, chunks

# Each kind, in the order of `Evidence.table`, with its weight before any review.
PRIOR_WEIGHTS = {
    "given label": 0.0,  # the label model sets it from the data
    "size of the given category": -0.7,
    "name": 0.3,
    "mean": 1.0,
    "mean by the given labels": 0.0,
    "size": 0.0,
    "neighbours": 0.7,
    "neighbours' given labels": 0.0,
    "reviews of that label": 1.0,
    "similar reviews of that label": 1.0,
    "close reviews": 1.0,
}
COSINE_SCALE = 10.0
_NEIGHBOURS = 16
_VOTE_FLOOR = 0.02


class Rows(NamedTuple):
    """Rows to judge. The anchors are the sample of rows that all evidence comes from."""

    vectors: Tensor
    """[n, D] from a `Space`."""
    given: Tensor
    """[n] each row's label before any review, or -1 if it had none of the model's."""
    places: Tensor
    """[n] each row's index among the anchors, or -1. An anchor is no evidence about itself."""
    neighbours: Tensor
    """[n, k] the nearest anchors."""
    neighbour_shares: Tensor

    def select(self, rows: Tensor | slice) -> "Rows":
        return Rows(*(column[rows] for column in self))

    @classmethod
    def near(cls, anchors: Tensor, vectors: Tensor, given: Tensor, places: Tensor) -> "Rows":
        """Finds the neighbours of `vectors` among the vectors `anchors`."""
        found = []
        for part in chunks(len(vectors), len(anchors) // 8 + 1):
            similarities = vectors[part] @ anchors.T
            similarities.masked_fill_(places[part, None] == torch.arange(len(anchors)), -1)
            found.append(similarities.topk(min(_NEIGHBOURS, len(anchors) - 1)))
        similarities, neighbours = map(torch.cat, zip(*found, strict=True))
        return cls(vectors, given, places, neighbours, (COSINE_SCALE * similarities).softmax(1))

    def votes(self, beliefs: Beliefs, categories: int) -> Tensor:
        """Returns [n, C]: the logarithm of the neighbours' mean belief."""
        theirs = beliefs.select(self.neighbours)
        weighted = theirs._replace(probabilities=theirs.probabilities * self.neighbour_shares[:, :, None])
        return (weighted.dense(categories) + _VOTE_FLOOR).log()


class Reviews(NamedTuple):
    places: Tensor
    """[r] indices among the anchors."""
    categories: Tensor
    trust: Tensor
    """[r] the chance that the reviewer made no slip."""

    def select(self, entries: Tensor | slice) -> "Reviews":
        return Reviews(*(column[entries] for column in self))


class Opinion(NamedTuple):
    """What is believed of the anchors, and the categories' means by that."""

    beliefs: Beliefs
    prototypes: Prototypes
    log_sizes: Tensor


class Evidence:
    def __init__(self, anchors: Rows, names: Tensor) -> None:
        self.anchors, self._names, self.categories = anchors, names, len(names)
        self.by_labels = self.opinion(Beliefs.certain(anchors.given))
        self._relative_sizes = self.by_labels.log_sizes - self.by_labels.log_sizes[anchors.given].mean()

    def opinion(self, beliefs: Beliefs, earlier: Opinion | None = None) -> Opinion:
        """The sizes move only half of the way from the `earlier` ones: under a negative weight they would swing."""
        prototypes = Prototypes(self.anchors.vectors, beliefs, self.categories)
        log_sizes = prototypes.sizes.log1p()
        return Opinion(
            beliefs, prototypes, log_sizes if earlier is None else log_sizes.lerp(earlier.log_sizes, 0.5)
        )

    def table(self, rows: Rows, opinion: Opinion, reviews: Reviews) -> Tensor:
        """Returns [kinds, n, C]."""
        count, is_anchor = self.categories, rows.places[:, None] >= 0
        given = Beliefs.certain(rows.given).dense(count)
        own_belief = opinion.beliefs.select(rows.places).dense(count) * is_anchor

        reviewed = self.anchors.select(reviews.places)
        is_another = rows.places[:, None] != reviewed.places
        has_same_label = (rows.given[:, None] == reviewed.given) & is_another
        cosines = F.relu(rows.vectors @ reviewed.vectors.T) * is_another

        def review_votes(strengths: Tensor) -> Tensor:
            return (
                torch.zeros_like(given).index_add_(1, reviews.categories, strengths * reviews.trust).log1p()
            )

        return torch.stack(
            [
                given,
                given * self._relative_sizes,
                COSINE_SCALE * rows.vectors @ self._names.T,
                COSINE_SCALE * opinion.prototypes.cosines(rows.vectors, own_belief),
                COSINE_SCALE * self.by_labels.prototypes.cosines(rows.vectors, given * is_anchor),
                opinion.log_sizes.expand_as(given),
                rows.votes(opinion.beliefs, count),
                rows.votes(self.by_labels.beliefs, count),
                review_votes(has_same_label),
                review_votes(has_same_label * (3 * cosines) ** 3),
                review_votes((2 * cosines) ** 6),
            ]
        )
