"""Reads the labels of query-product pairs, and the gains that turn them into a ranking."""

import math
from collections.abc import Iterable, Sequence

from pgmwn_fast.data.labels import label_key
from pgmwn_fast.errors import UserError

ESCI_GAINS = {"exact": 1.0, "substitute": 0.1, "complement": 0.01, "irrelevant": 0.0}
_ESCI_WORDS = {spelling: word for word in ESCI_GAINS for spelling in (word, word[0])}


def _esci_word(label: str) -> str | None:
    return _ESCI_WORDS.get(label_key(label))


def in_one_spelling(labels: Sequence[str], known: Sequence[str]) -> list[str]:
    """Spells E and Exact alike: as in `known`, or else as it comes first. Other label sets stay as they are."""
    distinct = list(filter(None, dict.fromkeys([*known, *labels])))
    if not all(map(_esci_word, known or distinct)):
        return list(labels)
    first = {_esci_word(label): label for label in reversed(distinct)}
    spelling = {label: first[_esci_word(label)] for label in distinct if _esci_word(label)}
    return [spelling.get(label, label) for label in labels]


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _all(values: Iterable[float | None]) -> list[float] | None:
    values = list(values)
    return None if None in values else [value for value in values if value is not None]


def label_gains(labels: Sequence[str], given: Sequence[str] | None = None) -> list[float] | None:
    """Returns each label's gain, or None if nothing tells it.

    `given` is LABEL=GAIN for each label, or four numbers for E, S, C and I. Without it, the gains are ESCI's, or
    the labels themselves if they are numbers.
    """
    is_esci = all(map(_esci_word, labels))

    def key(label: str) -> str:
        return (is_esci and _esci_word(label)) or label_key(label)

    if not given:
        return [ESCI_GAINS[key(label)] for label in labels] if is_esci else _all(map(_number, labels))
    if not any("=" in item for item in given):
        numbers = " ".join(given).replace(",", " ").split()
        given = [
            f"{word}={number}" for word, number in zip(ESCI_GAINS, numbers, strict=False) if len(numbers) == 4
        ]
    gain_of = {key(label): _number(gain) for label, _, gain in (item.rpartition("=") for item in given)}
    gains = _all(gain_of.get(key(label)) for label in labels)
    if gains is None or min(gains) < 0:
        others = ", or four numbers for E, S, C and I" if is_esci else ""
        raise UserError(
            f"--gains takes LABEL=GAIN, with a gain of 0 or more, for each of {', '.join(labels)}{others}"
        )
    return gains
