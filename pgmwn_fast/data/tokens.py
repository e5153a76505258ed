"""Texts as token ids in one flat array."""

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

_CHUNK = 4096
# Tokenising a whole cell only to cut it would make the time grow with the cell.
_CHARACTERS_PER_TOKEN = 32
_CHARACTERS_TO_CLEAN = 50_000
# Only the names of HTML's own tags: in "Cable <USB-C>", the brackets are the seller's.
_TAG_NAMES = (
    "a|abbr|article|b|big|blockquote|body|br|center|code|col|colgroup|dd|del|div|dl|dt|em|figcaption|figure|font|h[1-6]"
    "|head|hr|html|i|iframe|img|ins|li|link|mark|meta|nobr|o:p|ol|p|pre|s|section|small|span|strike|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul|wbr"
)
_MARKUP = re.compile(
    r"<(script|style)\b[^<>]*>.*?(?:</\1\s*>|\Z)|<!--.*?(?:-->|\Z)|<!\[CDATA\[|\]\]>"
    rf"|</?(?:{_TAG_NAMES})(?:\s++[\w:-]++\s*=[^<>]*+|\s*/?)(?:>|\Z)",
    re.IGNORECASE | re.DOTALL,
)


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

    def followed_by(self, other: "Tokens") -> "Tokens":
        starts = np.concatenate([self.starts, other.starts + len(self.ids)])
        return Tokens(
            np.concatenate([self.ids, other.ids]), starts, np.concatenate([self.lengths, other.lengths])
        )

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


def plain_text(text: str) -> str:
    """What the model reads of a cell: no HTML tags or entities, and accents in one form."""
    text = text[:_CHARACTERS_TO_CLEAN]
    if "&" in text:
        text = html.unescape(html.unescape(text))  # feeds often escape what was escaped already
    if "<" in text:
        text = " ".join(_MARKUP.sub(" ", text).split())
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def tokenize(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> Tokens:
    ids = [np.zeros(0, dtype=np.int32)]
    lengths: list[int] = []
    for start in range(0, len(texts), _CHUNK):
        chunk = [
            plain_text(text)[: max_tokens * _CHARACTERS_PER_TOKEN] for text in texts[start : start + _CHUNK]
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
