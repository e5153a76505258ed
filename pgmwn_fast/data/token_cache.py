"""Keeps a large catalogue's tokens in a file, which later runs and the other ranks of a machine map too."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub
import numpy as np
import tokenizers

from pgmwn_fast.data import tokens as tokens_module
from pgmwn_fast.data.io.disk import flush_to_disk
from pgmwn_fast.data.tokens import Tokens, token_chunks, tokenize

_FEWEST_ROWS = 100_000
_KEPT_BYTES = 2 * 10**9
_HASHED_ROWS = 16_384

logger = logging.getLogger(__name__)


def cached_tokens(
    tokenizer: Any, texts: Sequence[str], max_tokens: int, queries: Sequence[str] | None = None
) -> Tokens:
    """Tokenises as `tokenize` does, through a file that holds all ids and then each text's length, as int32."""
    if len(texts) < _FEWEST_ROWS or not tokenizer.is_fast:
        return tokenize(tokenizer, texts, max_tokens, queries)
    try:
        folder = huggingface_hub.cached_assets_path("pgmwn_fast", "tokens")
        path = folder / f"{_key(tokenizer, texts, max_tokens, queries)}.tokens"
        with filelock.FileLock(folder / "lock"):
            tokens = _mapped(path, len(texts))
            if tokens is None:
                _make_room(folder)
                _write(path, token_chunks(tokenizer, texts, max_tokens, queries))
                tokens = _mapped(path, len(texts))
            path.touch()
        assert tokens is not None
        logger.info("The tokens are cached in %s.", path)
        return tokens
    except OSError as error:
        logger.warning("The tokens stay in memory, since they cannot be cached: %s", error)
        return tokenize(tokenizer, texts, max_tokens, queries)


def _key(tokenizer: Any, texts: Sequence[str], max_tokens: int, queries: Sequence[str] | None) -> str:
    """Hashes all that decides the tokens, the code that cleans a text included."""
    rules = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    rules.no_truncation()  # each call sets these two
    rules.no_padding()
    digest = hashlib.sha256(Path(tokens_module.__file__).read_bytes())
    digest.update(f"{rules.to_str()} {tokenizer.truncation_side} {max_tokens} {len(texts)}".encode())
    for column in (texts, queries or ()):
        for start in range(0, len(column), _HASHED_ROWS):
            part = column[start : start + _HASHED_ROWS]
            digest.update(np.fromiter(map(len, part), dtype=np.int64).tobytes() + "".join(part).encode())
    return digest.hexdigest()[:32]


def _write(path: Path, chunks: Iterable[Tokens]) -> None:
    staged, lengths = path.with_name("unfinished"), []
    staged.touch(mode=0o600)  # tokens can be read back as titles
    try:
        with staged.open("wb") as file:
            for chunk in chunks:
                file.write(chunk.ids.data)
                lengths.append(chunk.lengths)
            file.write(np.concatenate(lengths, dtype=np.int32).data)
        flush_to_disk(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _mapped(path: Path, rows: int) -> Tokens | None:
    """Maps the file's tokens, or returns None if it is missing or cut short."""
    with suppress(FileNotFoundError, ValueError):
        numbers = np.asarray(np.memmap(path, dtype=np.int32, mode="r"))
        ids, lengths = numbers[:-rows], numbers[-rows:].astype(np.int64)
        if len(lengths) == rows and lengths.min() > 0 and lengths.sum() == len(ids):
            return Tokens.of(ids, lengths)
    return None


def _make_room(folder: Path) -> None:
    """Drops the files that were used longest ago."""
    total = 0
    for path in sorted(folder.glob("*.tokens"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > _KEPT_BYTES:
            path.unlink()
