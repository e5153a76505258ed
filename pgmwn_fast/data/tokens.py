"""Texts as token ids in one flat array."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from threading import Lock
from typing import Any

import numpy as np

MARK_SHIFT = 24
"""The bits of an id from here on mark a pair's token: 1 if it is the product's, plus 2 if the other text has it too."""
MARKS = 4
ID_MASK = (1 << MARK_SHIFT) - 1

_CHUNK = 4096
# A call sets the tokenizer's truncation, which fails or misleads while another thread encodes.
_TOKENIZING = Lock()
_FEWEST_PRODUCT_TOKENS = 4
# Tokenising a whole cell only to cut it would make the time grow with the cell.
CHARACTERS_PER_TOKEN = 32
CHARACTERS_TO_CLEAN = 50_000
# Only the names of HTML's own tags: in "Cable <USB-C>", the brackets are the seller's.
_TAG_NAMES = (
    "a|abbr|article|b|big|blockquote|body|br|center|code|col|colgroup|dd|del|div|dl|dt|em|figcaption|figure|font|h[1-6]"
    "|head|hr|html|i|iframe|img|ins|li|link|mark|meta|nobr|o:p|ol|p|pre|s|section|small|span|strike|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul|wbr"
)
MARKUP = re.compile(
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
    details: "Tokens | None" = None
    """Of each row's further columns, which the n-gram model alone reads. A row with none has the length 0."""

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Tokens":
        return cls(ids, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, rows: np.ndarray | slice) -> "Tokens":
        details = None if self.details is None else self.details.select(rows)
        return Tokens(self.ids, self.starts[rows], self.lengths[rows], details)

    def followed_by(self, other: "Tokens") -> "Tokens":
        """Appends texts that have no details."""
        details = self.details
        if details is not None:
            details = details.followed_by(Tokens.of(other.ids[:0], np.zeros_like(other.lengths)))
        starts = np.concatenate([self.starts, other.starts + len(self.ids)])
        lengths = np.concatenate([self.lengths, other.lengths])
        return Tokens(np.concatenate([self.ids, other.ids]), starts, lengths, details)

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


_NO_TOKENS = Tokens.of(np.zeros(0, dtype=np.int32), np.zeros(0, dtype=np.int64))


def distinct_ids(texts: Sequence[Tokens]) -> np.ndarray:
    """Of the arrays that `texts` are views of, without the marks."""
    is_used = np.zeros(ID_MASK + 1, dtype=bool)
    for ids in {id(tokens.ids): tokens.ids for tokens in texts}.values():
        for part in np.array_split(ids, len(ids) // 2**20 + 1):
            is_used[part & ID_MASK] = True
    return np.flatnonzero(is_used)


def plain_text(text: str) -> str:
    """What the model reads of a cell: no HTML tags or entities, and accents in one form."""
    text = text[:CHARACTERS_TO_CLEAN]
    if "&" in text:
        text = html.unescape(html.unescape(text))  # feeds often escape what was escaped already
    if "<" in text:
        text = " ".join(MARKUP.sub(" ", text).split())
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def has_text(title: str) -> bool:
    """A cell of dashes or of empty tags says no more than an empty one."""
    return any(map(str.isalnum, plain_text(title)))


def tokenize(
    tokenizer: Any, texts: Sequence[str], max_tokens: int, queries: Sequence[str] | None = None
) -> Tokens:
    chunks = [_NO_TOKENS, *token_chunks(tokenizer, texts, max_tokens, queries)]
    return Tokens.of(
        np.concatenate([chunk.ids for chunk in chunks]), np.concatenate([chunk.lengths for chunk in chunks])
    )


def token_chunks(
    tokenizer: Any, texts: Sequence[str], max_tokens: int, queries: Sequence[str] | None
) -> Iterator[Tokens]:
    def cleaned(part: Sequence[str]) -> list[str]:
        return [plain_text(text)[: max_tokens * CHARACTERS_PER_TOKEN] for text in part]

    for start in range(0, len(texts), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        with _TOKENIZING:
            if queries is None:
                rows = _single_texts(tokenizer, max_tokens, cleaned(texts[chunk]))
            else:
                rows = _marked_pairs(tokenizer, max_tokens, cleaned(queries[chunk]), cleaned(texts[chunk]))
        rows = [row or [0] for row in rows]  # a tokenizer with no special tokens can give none
        yield Tokens.of(
            np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64)
        )


def _encode(tokenizer: Any, max_tokens: int, truncation: str | bool, *texts: list[str]) -> Any:
    return tokenizer(
        *texts,
        truncation=truncation,
        max_length=max_tokens,
        return_attention_mask=False,
        return_token_type_ids=False,
    )


def _single_texts(tokenizer: Any, max_tokens: int, texts: list[str]) -> list[list[int]]:
    if not tokenizer.is_fast:
        return _encode(tokenizer, max_tokens, True, texts)["input_ids"]
    backend = tokenizer.backend_tokenizer  # transformers' call also works out offsets, a quarter of its time
    backend.no_padding()
    backend.enable_truncation(max_tokens, direction=tokenizer.truncation_side)
    return [encoding.ids for encoding in backend.encode_batch_fast(texts)]


def _marked_pairs(
    tokenizer: Any, max_tokens: int, queries: list[str], products: list[str]
) -> list[list[int]]:
    """The product is cut, and the query only if it alone would fill the place."""
    # Shoppers type no capitals, and a cased tokenizer would find few tokens in common.
    queries, products = ([text.lower() for text in part] for part in (queries, products))
    room = max_tokens - tokenizer.num_special_tokens_to_add(pair=True) - _FEWEST_PRODUCT_TOKENS
    fits = np.array(
        [len(ids) <= room for ids in tokenizer(queries, add_special_tokens=False, verbose=False)["input_ids"]]
    )
    rows: list[list[int]] = [[] for _ in queries]
    for truncation, chosen in (
        ("only_second", np.flatnonzero(fits)),
        ("longest_first", np.flatnonzero(~fits)),
    ):
        if len(chosen):
            encoded = _encode(
                tokenizer,
                max_tokens,
                truncation,
                *([part[i] for i in chosen] for part in (queries, products)),
            )
            for row, encoding in zip(chosen, encoded.encodings, strict=True):
                rows[row] = _marked(encoding.ids, encoding.sequence_ids, tokenizer.unk_token_id)
    return rows


def _marked(ids: list[int], sides: list[int | None], unknown: int | None) -> list[int]:
    """`sides` has 0 for the query's tokens, 1 for the product's, and None for special ones."""
    start = sides.index(1) if 1 in sides else len(ids)
    query = {token for token, side in zip(ids[:start], sides, strict=False) if side == 0}
    shared = query.intersection(ids[start:]) - {unknown}
    return [
        token | ((place >= start) + 2 * (token in shared)) << MARK_SHIFT for place, token in enumerate(ids)
    ]
