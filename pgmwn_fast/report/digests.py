"""Short names for contents, to tell whether they have changed."""

import hashlib


def digest(value: object) -> str:
    """For values whose `repr` is complete and the same in every process: no arrays and no sets."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
