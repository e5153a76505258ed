"""Chooses an encoder that can read the titles, and notices one that cannot."""

import logging
import random
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import py3langid

from pgmwn_fast.data.tokens import plain_text

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# One title is mostly a brand and a model number, and passes for any language. A dozen together do not.
_TEXTS_PER_PASSAGE = 12
_PASSAGES = 60
_CHARACTERS_PER_TEXT = 200
_FOREIGN_SHARE = 1 / 3
_LOCALE_SHARE = 0.05
_FEWEST_BYTES = 40
# An English encoder spells another script letter by letter, so a smaller share of it is already too much.
_OTHER_SCRIPT_SHARE = 0.1
_OTHER_SCRIPT = re.compile(r"[^\W\d\x00-\u036f]{3}")
_UNKNOWN_TOKEN_SHARE = 0.1
_WORD = re.compile(r"\w+")

logger = logging.getLogger(__name__)


def _sample(texts: Sequence[str]) -> list[str]:
    drawn = random.Random(0).sample(texts, min(len(texts), _PASSAGES * _TEXTS_PER_PASSAGE))
    return [plain_text(text)[:_CHARACTERS_PER_TEXT] for text in drawn]


def _passages(texts: Sequence[str]) -> list[str]:
    """Joins the words of random texts into passages, without their numbers and codes."""
    generator, passages = random.Random(0), []
    for _ in range(_PASSAGES):
        drawn = generator.sample(texts, min(_TEXTS_PER_PASSAGE, len(texts)))
        words = _WORD.findall(" ".join(drawn).lower())
        passages.append(" ".join(word for word in words if word.isalpha() or not word.isascii()))
    return passages


def foreign_language(texts: Sequence[str]) -> str | None:
    """Returns the code of the commonest language besides English, if much of the text is not English."""
    sample = _sample(texts)
    other_script = [text for text in sample if _OTHER_SCRIPT.search(text)]
    passages = _passages(other_script if len(other_script) > _OTHER_SCRIPT_SHARE * len(sample) else sample)
    languages = Counter(
        py3langid.classify(text)[0] for text in passages if len(text.encode()) >= _FEWEST_BYTES
    )
    del languages["en"], languages["zxx"]  # the code for no language at all
    return languages.most_common(1)[0][0] if languages.total() > _FOREIGN_SHARE * _PASSAGES else None


def choose_encoder(titles: Sequence[str], locales: Sequence[str] | None = None) -> str:
    parts = [titles]
    for locale, rows in Counter(locales or ()).items():
        if rows > _LOCALE_SHARE * len(titles):  # among many English titles, the others would go unnoticed
            parts.append([title for title, own in zip(titles, locales or (), strict=True) if own == locale])
    language = next(filter(None, map(foreign_language, parts)), None)
    if language:
        logger.info(
            "Many titles are not English (language code %r), so the encoder is the multilingual %s.",
            language,
            MULTILINGUAL_ENCODER,
        )
        return MULTILINGUAL_ENCODER
    logger.info("The titles read as English, so the encoder is %s.", DEFAULT_ENCODER)
    return DEFAULT_ENCODER


def warn_if_unreadable(name: str, tokenizer: Any, titles: Sequence[str]) -> None:
    encoded = tokenizer(_passages(_sample(titles)), add_special_tokens=False, verbose=False)
    ids = [token for passage in encoded.input_ids for token in passage]
    unknown = ids.count(tokenizer.unk_token_id)
    if unknown > _UNKNOWN_TOKEN_SHARE * len(ids):
        reason = f"{unknown / len(ids):.0%} of their tokens are unknown to it"
    else:
        language = foreign_language(titles)
        if not language or foreign_language(_vocabulary_sample(tokenizer)):
            return
        reason = f"its vocabulary is English, and many of them are not (language code {language!r})"
    advice = "" if name == MULTILINGUAL_ENCODER else f" Try --encoder {MULTILINGUAL_ENCODER}."
    logger.warning("The encoder %s cannot read these titles well: %s.%s", name, reason, advice)


def _vocabulary_sample(tokenizer: Any) -> list[str]:
    """Joins random tokens into texts about as long as titles."""
    size, generator = len(tokenizer), random.Random(0)
    return [" ".join(tokenizer.decode([generator.randrange(size)]) for _ in range(8)) for _ in range(200)]
