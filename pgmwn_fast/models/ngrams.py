"""A sparse linear model on token unigrams and bigrams. It sees the brands and model numbers that an encoder blurs."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pgmwn_fast.data.tokens import Tokens


def ngram_keys(tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The text and the key of every unigram and bigram. A bigram's key has its first token in the high bits."""
    ids, owner, position = tokens.flatten()
    follows = np.flatnonzero(position > 0)
    ids = ids.astype(np.int64)
    return np.concatenate([owner, owner[follows]]), np.concatenate(
        [ids, (ids[follows - 1] + 1) << 32 | ids[follows]]
    )


@dataclass(frozen=True)
class NgramFeatures:
    keys: np.ndarray
    """[F] sorted."""
    rarity: np.ndarray
    """[F] inverse document frequency."""

    @classmethod
    def of(cls, tokens: Tokens) -> "NgramFeatures":
        keys = np.unique(ngram_keys(tokens)[1])
        texts_with = np.bincount(cls(keys, np.ones(len(keys)))(tokens).indices, minlength=len(keys))
        # What is in every text, such as a start token, gets almost nothing.
        rarity = np.log((len(tokens) + 1) / texts_with) + (texts_with < len(tokens))
        return cls(keys, rarity.astype(np.float32))

    def __call__(self, tokens: Tokens) -> sparse.csr_matrix:
        """[n, F], each row of length 1 or 0."""
        owner, keys = ngram_keys(tokens)
        columns = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        known = self.keys[columns] == keys
        matrix = sparse.csr_matrix(
            (known[known], (owner[known], columns[known])), (len(tokens), len(self.keys))
        )
        matrix = matrix.astype(np.float32)
        matrix.data = self.rarity[matrix.indices]
        lengths = np.sqrt(np.asarray(matrix.power(2).sum(1)).ravel())
        matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
        return matrix


@dataclass(frozen=True)
class NgramModel:
    features: NgramFeatures
    weights: sparse.csr_matrix
    """[F, C]."""
    bias: np.ndarray

    def scores(self, tokens: Tokens) -> np.ndarray:
        """[n, C], about 1 for a title's own category and -1 for the others."""
        return (self.features(tokens) @ self.weights).toarray() + self.bias

    def to_arrays(self) -> dict[str, np.ndarray]:
        weights = {
            "values": self.weights.data,
            "categories": self.weights.indices,
            "starts": self.weights.indptr,
        }
        return {"keys": self.features.keys, "rarity": self.features.rarity, "bias": self.bias, **weights}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "NgramModel":
        shape = len(arrays["keys"]), len(arrays["bias"])
        weights = sparse.csr_matrix((arrays["values"], arrays["categories"], arrays["starts"]), shape)
        weights.check_format()  # scipy would follow a damaged index out of its arrays
        return cls(NgramFeatures(arrays["keys"], arrays["rarity"]), weights, arrays["bias"])
