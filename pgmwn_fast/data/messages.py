"""Tells the user how a file was read, so that a wrong guess shows at once."""

import logging
from collections.abc import Sequence

from pgmwn_fast.data.columns import LABEL_NAMES, RELEVANCE_NAMES, TEXT_NAMES
from pgmwn_fast.data.io.table import Table
from pgmwn_fast.data.platforms import Platform
from pgmwn_fast.data.reading import Reading

logger = logging.getLogger(__name__)


def describe_choice(
    table: Table,
    reading: Reading,
    text_names: Sequence[str],
    label_names: Sequence[str] = (),
    platform: Platform | None = None,
) -> None:
    label = f" Label: {' > '.join(label_names)}." if label_names else ""
    kind = f"{platform.name}, " if platform else ""
    logger.info(
        "%s (%s%s). Text: %s.%s", table.path, kind, table.content.description, " + ".join(text_names), label
    )
    usual_labels = (*LABEL_NAMES, "subcategory", *(platform.labels if platform else ()))
    choices = [(text_names[0], TEXT_NAMES, "--text-column")]
    if label_names:
        choices.append(
            (label_names[0], RELEVANCE_NAMES if reading.has_queries else usual_labels, "--label-column")
        )
    for column, usual, option in choices:
        others = [table.header[index] for index in sorted(table.find_all(usual))]
        others = [name for name in others if name not in (*text_names, *label_names)]
        if others and column in reading.found_by_name:
            logger.info(
                "  To use %s in place of %r, give %s.", " or ".join(map(repr, others)), column, option
            )


def describe_examples(titles: Sequence[str], labels: Sequence[str], queries: Sequence[str] | None) -> None:
    """Logs three rows. One is beyond ASCII, if any is, since that shows whether the encoding is right."""
    unusual = next((row for row, title in enumerate(titles) if not title[:70].isascii()), len(titles) - 1)
    for row in dict.fromkeys([0, len(titles) // 2, unusual]):
        query = f"{queries[row][:50]!r} and " if queries else ""
        logger.info("  %s%r -> %r", query, titles[row][:70], labels[row][:150])
