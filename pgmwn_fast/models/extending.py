"""Adds categories to a trained model, or removes them, with no training. The trained ones' logits stay as they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from pgmwn_fast.data.labels import category_indices, label_key, suggestion
from pgmwn_fast.data.limits import MAX_CATEGORIES, MAX_LABEL_CHARACTERS
from pgmwn_fast.data.tokens import Tokens, has_text
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.saved import TrainedModel

# All chosen on validation rows, with a tenth of the categories held out.
_CENTRING = 0.5  # a trained row has lost much of what all names share
_HANDICAP = 2.0  # logits: a mean of examples lies closer to strangers than a trained row does
_NGRAM_GAINS = (2.0, 4.0)  # for a name alone, and for many titles
_NGRAM_BIAS = -1.05  # for many titles; a name alone has none
_CENTRE_NAMES = 256


def with_added(
    model: TrainedModel, categories: Sequence[tuple[str, Sequence[str]]], descriptions: Mapping[str, str]
) -> TrainedModel:
    """Returns a model that shares the encoder and ends with the `categories`, each a name and its titles.

    `descriptions` explain names that are codes.
    """
    old, new = list(model.card.categories), [name for name, _ in categories]
    if not isinstance(model.classifier.head, CosineHead):
        raise UserError(
            f"this model has the {model.card.head!r} head, which takes new categories only by training: "
            "use train --init-from. The default recipe and method need none"
        )
    _check_names(new)
    taken = [index for index in category_indices(new, old) if index < len(old)]
    if taken:
        raise UserError(f"the model already has the category {old[taken[0]]!r}")
    if len(old) + len(new) > MAX_CATEGORIES:
        raise UserError(f"the model would have more categories than the limit of {MAX_CATEGORIES:,}")

    reading = replace(model.card.reading, descriptions={**model.card.reading.descriptions, **descriptions})
    grown = model.with_categories([*old, *new])
    grown.card = replace(grown.card, reading=reading)
    names = grown.category_texts()
    groups = [
        [name, *filter(has_text, titles)]
        for name, (_, titles) in zip(names[len(old) :], categories, strict=True)
    ]
    texts = model.tokenize([text for group in groups for text in group])
    sizes = np.array([len(group) for group in groups])
    owner = np.repeat(np.arange(len(new)), sizes)

    head = grown.classifier.head
    head.names[len(old) :] = prototypes(model, names[: len(old)], texts, owner)
    head.shift[len(old) :] = head.shift[: len(old)].median() - _HANDICAP
    if model.ngrams is not None:
        ngrams = model.ngrams.with_ngrams_of(texts)
        by_category = sparse.csr_matrix((np.ones(len(owner)), (owner, np.arange(len(owner)))))
        sums, title_share = by_category @ ngrams.features(texts), 1 - 1 / sizes
        lengths = np.sqrt(np.asarray(sums.power(2).sum(1))).ravel().clip(min=1e-6)
        weights = sparse.diags(np.interp(title_share, (0, 1), _NGRAM_GAINS) / lengths) @ sums
        grown.ngrams = ngrams.followed_by(weights.T, _NGRAM_BIAS * title_share)
    return grown


def without(model: TrainedModel, names: Sequence[str]) -> TrainedModel:
    old = model.card.categories
    _check_names(names)
    indices = category_indices(names, old)
    for name, index in zip(names, indices, strict=True):
        if index >= len(old):
            raise UserError(f"the model has no category {name!r}.{suggestion(name, old)}")
    kept = np.setdiff1d(np.arange(len(old)), indices)
    if len(kept) < 2:
        raise UserError(f"a model needs at least 2 categories, and {len(kept)} would be left")
    smaller = model.with_categories([old[index] for index in kept])
    smaller.ngrams = model.ngrams and model.ngrams.of_categories(kept)
    return smaller


def prototypes(model: TrainedModel, known_names: Sequence[str], texts: Tokens, owner: np.ndarray) -> Tensor:
    """Makes rows [K, D] for the cosine head's table, each from the `texts` that have its number in `owner`."""

    def directions(tokens: Tokens) -> Tensor:
        return F.normalize(model.classifier.embeddings(tokens))

    stride = math.ceil(len(known_names) / _CENTRE_NAMES)
    centre = directions(model.tokenize(known_names[::stride])).mean(0)
    index = torch.from_numpy(owner).to(centre.device)
    sums = centre.new_zeros(owner.max() + 1, len(centre)).index_add_(0, index, directions(texts))
    return F.normalize(sums / index.bincount()[:, None] - _CENTRING * centre)


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise UserError("no category was given")
    seen = set()
    for name in names:
        key = label_key(name)
        if not 0 < len(key) <= MAX_LABEL_CHARACTERS:
            raise UserError(f"a category's name must have 1 to {MAX_LABEL_CHARACTERS:,} characters")
        if key in seen:
            raise UserError(f"the category {name!r} is given twice")
        seen.add(key)
