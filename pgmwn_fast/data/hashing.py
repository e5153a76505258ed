"""64-bit keys for texts, and the search for them."""

import hashlib
from collections.abc import Iterable

import numpy as np


def hashes(texts: Iterable[bytes], seed: int = 0) -> np.ndarray:
    digests, salt = bytearray(), f"{seed} ".encode()
    for text in texts:
        digests += hashlib.blake2b(salt + text, digest_size=8).digest()
    return np.frombuffer(digests, dtype="<u8")


def places_in(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, its first index in `keys`, or -1."""
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[places] == wanted, places, -1)
