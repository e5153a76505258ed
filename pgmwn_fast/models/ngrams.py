"""A sparse linear model on token unigrams and bigrams. It sees the brands and model numbers that an encoder blurs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from torch import Tensor

from pgmwn_fast.data.tokens import Tokens

_PART_ROWS = 32_768
DETAILS_WEIGHT = 0.9  # beside 1 for the title


def bigram_keys[Ids: (np.ndarray, Tensor)](first: Ids, second: Ids) -> Ids:
    """Of 64-bit token ids. A unigram's key is its id."""
    return (first + 1) * 2**32 + second


def title_scales[Flags: (np.ndarray, Tensor)](has_details: Flags) -> Flags:
    """Returns what a row's features are multiplied by, so that its scores have one scale with details or without."""
    return (1 + DETAILS_WEIGHT**2 * has_details) ** -0.5


def with_parents[Scores: (np.ndarray, Tensor)](scores: Scores, columns: Scores) -> Scores:
    """Takes the scores [n, K] of categories and parents to [n, C]. See `NgramModel.columns`."""
    return scores[:, columns[:, 0]] + (scores[:, columns[:, 1]] + scores[:, columns[:, 2]]) / 2


def ngram_keys(tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The text and the key of every unigram and bigram."""
    ids, owner, position = tokens.flatten()
    follows = np.flatnonzero(position > 0)
    ids = ids.astype(np.int64)
    return np.concatenate([owner, owner[follows]]), np.concatenate(
        [ids, bigram_keys(ids[follows - 1], ids[follows])]
    )


@dataclass(frozen=True)
class NgramFeatures:
    keys: np.ndarray
    """[F] sorted."""
    rarity: np.ndarray
    """[F] inverse document frequency."""
    is_added: np.ndarray
    """[F] whether it came with a category that was added after training."""

    @classmethod
    def of(cls, tokens: Tokens) -> "NgramFeatures":
        """Counts a row's details as a text of their own."""
        parts = [*_parts(tokens), *(_parts(tokens.details) if tokens.details else ())]
        texts = sum(np.count_nonzero(part.lengths) for part in parts)
        found = np.concatenate([_distinct(ngram_keys(part)[1]) for part in parts])
        unweighted = cls(
            keys := _distinct(found), np.ones(len(keys), dtype=np.float32), np.zeros(len(keys), dtype=bool)
        )
        texts_with = np.zeros(len(keys), dtype=np.int64)
        for part in parts:
            np.add.at(texts_with, unweighted._entries(part)[1], 1)
        # What is in every text, such as a start token, gets almost nothing.
        rarity = np.log((texts + 1) / texts_with) + (texts_with < texts)
        return replace(unweighted, rarity=rarity.astype(np.float32))

    def _entries(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The value and the column of each known n-gram, text by text, and how many each text has."""
        owner, keys = ngram_keys(tokens)
        order = np.argsort(keys)  # a search in this order stays in the cache
        owner, keys = owner[order], keys[order]
        columns = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        owner, columns = np.divmod(
            _distinct((owner * len(self.keys) + columns)[self.keys[columns] == keys]), len(self.keys)
        )
        values, is_added = self.rarity[columns], self.is_added[columns]
        # The trained n-grams are divided by their own length, so that added ones change no trained score.
        of_trained, of_all = (np.bincount(owner, part * part)[owner] for part in (values * ~is_added, values))
        values /= np.sqrt(np.where(is_added, of_all, of_trained))
        return values, columns.astype(np.int32), np.bincount(owner, minlength=len(tokens))

    def __call__(self, tokens: Tokens) -> sparse.csr_matrix:
        """Returns [n, F]. A title's trained n-grams have the length 1 or 0, and with its details about that."""
        titles = self._unit_rows(tokens)
        if tokens.details is None:
            return titles
        scales = title_scales(tokens.details.lengths > 0).astype(np.float32)
        return sparse.diags(scales) @ (titles + DETAILS_WEIGHT * self._unit_rows(tokens.details))

    def _unit_rows(self, tokens: Tokens) -> sparse.csr_matrix:
        most = 2 * int(tokens.lengths.sum())  # joining the parts would take twice the memory
        values, columns, starts = (
            np.empty(most, np.float32),
            np.empty(most, np.int32),
            [np.zeros(1, np.int64)],
        )
        for part_values, part_columns, counts in map(self._entries, _parts(tokens)):
            starts.append((start := starts[-1][-1]) + np.cumsum(counts))
            values[start : starts[-1][-1]], columns[start : starts[-1][-1]] = part_values, part_columns
        end = starts[-1][-1]
        return sparse.csr_matrix(
            (values[:end], columns[:end], np.concatenate(starts)), (len(tokens), len(self.keys))
        )


def _parts(tokens: Tokens) -> Iterator[Tokens]:
    """The keys of a whole catalogue would take gigabytes."""
    return (tokens.select(slice(start, start + _PART_ROWS)) for start in range(0, len(tokens), _PART_ROWS))


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique` hashes first, which takes many times as long as this sort."""
    numbers = np.sort(numbers)
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))


@dataclass(frozen=True)
class NgramModel:
    features: NgramFeatures
    weights: sparse.csr_matrix
    """[F, K]: a column for each category, and for each parent that categories share."""
    bias: np.ndarray
    columns: np.ndarray | None = None
    """[C, 3] each category's own column, and those of its two nearest parents. None if no category has a parent.

    A parent has more rows to learn from than a rare category below it. One with fewer parents repeats a column.
    """

    def scores(self, tokens: Tokens) -> np.ndarray:
        """Returns [n, C]. Each column scores about 1 for a title of its own, and -1 for the others."""
        scores = (self.features(tokens) @ self.weights).toarray() + self.bias
        return scores if self.columns is None else with_parents(scores, self.columns)

    def of_categories(self, categories: np.ndarray) -> "NgramModel":
        columns = None
        if self.columns is not None:
            categories, columns = np.unique(self.columns[categories], return_inverse=True)
        return NgramModel(self.features, self.weights[:, categories], self.bias[categories], columns)

    def with_ngrams_of(self, tokens: Tokens) -> "NgramModel":
        """Those that it lacks count as rare, and have no weight yet."""
        old, new = self.features, np.setdiff1d(ngram_keys(tokens)[1], self.features.keys)
        places = np.searchsorted(old.keys, new)
        features = NgramFeatures(
            np.insert(old.keys, places, new),
            np.insert(old.rarity, places, old.rarity.max()),
            np.insert(old.is_added, places, True),
        )
        starts = np.insert(self.weights.indptr, places, self.weights.indptr[places])
        weights = sparse.csr_matrix(
            (self.weights.data, self.weights.indices, starts), (len(starts) - 1, len(self.bias))
        )
        return replace(self, features=features, weights=weights)

    def followed_by(self, weights: sparse.spmatrix, bias: np.ndarray) -> "NgramModel":
        """Adds categories. They borrow from no parent, since none has learned from their titles."""
        columns = self.columns
        if columns is not None:
            columns = np.concatenate(
                [columns, len(self.bias) + np.arange(len(bias))[:, None].repeat(3, axis=1)]
            )
        weights = sparse.hstack([self.weights, weights], format="csr", dtype=np.float32)
        return NgramModel(
            self.features, weights, np.concatenate([self.bias, bias], dtype=np.float32), columns
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        weights = {
            "values": self.weights.data,
            "categories": self.weights.indices,
            "starts": self.weights.indptr,
        }
        columns = {} if self.columns is None else {"columns": np.ascontiguousarray(self.columns)}
        return {**vars(self.features), "bias": self.bias, **weights, **columns}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "NgramModel":
        shape = len(arrays["keys"]), len(arrays["bias"])
        weights = sparse.csr_matrix((arrays["values"], arrays["categories"], arrays["starts"]), shape)
        weights.check_format()  # scipy would follow a damaged index out of its arrays
        is_added = arrays.get("is_added", np.zeros(shape[0], dtype=bool))  # format 1 has none
        features = NgramFeatures(arrays["keys"], arrays["rarity"], is_added)
        return cls(features, weights, arrays["bias"], arrays.get("columns"))
