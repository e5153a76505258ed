"""Texts as token ids in one flat array."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

_CHUNK = 4096
# Tokenising a whole cell only to cut it would make the time grow with the cell.
_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    """[total] int32."""
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Tokens":
        return cls(ids, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, rows: np.ndarray | slice) -> "Tokens":
        return Tokens(self.ids, self.starts[rows], self.lengths[rows])

    def flatten(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each token's id, its text and its position in that text."""
        owner = np.repeat(np.arange(len(self)), self.lengths)
        position = np.arange(len(owner)) - (np.cumsum(self.lengths) - self.lengths)[owner]
        return self.ids[self.starts[owner] + position], owner, position

    def thinned(self, share: float, generator: np.random.Generator) -> "Tokens":
        """Leaves out each token with the chance `share`, but for the two ends and one between them."""
        ids, owner, position = self.flatten()
        spared = generator.integers(1, np.maximum(self.lengths - 1, 2))
        is_kept = (position == 0) | (position == self.lengths[owner] - 1) | (position == spared[owner])
        is_kept |= generator.random(len(ids)) >= share
        return Tokens.of(ids[is_kept], np.bincount(owner[is_kept]))


def tokenize(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> Tokens:
    ids = [np.zeros(0, dtype=np.int32)]
    lengths: list[int] = []
    for start in range(0, len(texts), _CHUNK):
        chunk = [
            html.unescape(text[: max_tokens * _CHARACTERS_PER_TOKEN])
            for text in texts[start : start + _CHUNK]
        ]
        encoded = tokenizer(
            chunk,
            truncation=True,
            max_length=max_tokens,
            return_attention_mask=False,
            return_token_type_ids=False,
        )
        rows = [
            row or [0] for row in encoded["input_ids"]
        ]  # a tokenizer with no special tokens can give none
        ids.append(np.fromiter(chain.from_iterable(rows), dtype=np.int32))
        lengths.extend(map(len, rows))
    return Tokens.of(np.concatenate(ids), np.array(lengths, dtype=np.int64))
