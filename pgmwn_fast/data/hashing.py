"""Hashes texts to 64-bit keys, and searches among such keys."""

import hashlib
from collections.abc import Iterable

import numpy as np


def hashes(texts: Iterable[bytes], seed: int = 0) -> np.ndarray:
    digests, salt = bytearray(), f"{seed} ".encode()
    for text in texts:
        digests += hashlib.blake2b(salt + text, digest_size=8).digest()
    return np.frombuffer(digests, dtype="<u8")


def find_keys(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the first index in `keys` of each of `wanted`, or -1."""
    order = np.argsort(keys, kind="stable")
    indices = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[indices] == wanted, indices, -1)
