"""Turns texts into unit vectors whose dot product counts both their meaning and the words that they share."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.models.ngrams import NgramFeatures

_WHITENING_POWER = 0.15
_NGRAM_SHARE = 0.3
_NGRAM_WIDTH = 512


class WordVectors:
    """The TF-IDF of each text's n-grams, hashed to a fixed width."""

    def __init__(self, sample: Tokens) -> None:
        self._ngrams, generator = NgramFeatures.of(sample), np.random.default_rng(0)
        count = len(self._ngrams.keys)
        signs = generator.choice(np.array([-1, 1], dtype=np.float32), count)
        entries = signs, generator.integers(_NGRAM_WIDTH, size=count), np.arange(count + 1)
        self._hashing = sparse.csr_matrix(entries, (count, _NGRAM_WIDTH))

    def __call__(self, tokens: Tokens) -> Tensor:
        return F.normalize(torch.from_numpy((self._ngrams(tokens) @ self._hashing).toarray()))


class Space:
    """Centres and partly whitens the embeddings, and appends the `WordVectors`."""

    def __init__(self, embeddings: Tensor, tokens: Tokens) -> None:
        """Takes its statistics from a sample of the rows."""
        embeddings = F.normalize(embeddings)
        self._mean = embeddings.mean(0)
        centred = embeddings - self._mean
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
        self._whitening = (axes * (variances + variances.mean() + 1e-12) ** -_WHITENING_POWER).float()
        self._words = WordVectors(tokens)

    def titles(self, embeddings: Tensor, tokens: Tokens) -> Tensor:
        return self._vectors(F.normalize(embeddings) - self._mean, tokens)

    def names(self, embeddings: Tensor, tokens: Tokens) -> Tensor:
        """Centres the category names by their own mean, since they are written in another style than titles."""
        embeddings = F.normalize(embeddings)
        return self._vectors(embeddings - embeddings.mean(0), tokens)

    def _vectors(self, centred: Tensor, tokens: Tokens) -> Tensor:
        meaning, words = F.normalize(centred @ self._whitening), self._words(tokens)
        return F.normalize(torch.cat([(1 - _NGRAM_SHARE) ** 0.5 * meaning, _NGRAM_SHARE**0.5 * words], dim=1))
