"""Gathers a label column within the limits, and turns it into each row's category."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.labels import Label, LabelRules, label_key
from pgmwn_fast.data.limits import MAX_CATEGORIES, MAX_LABEL_CHARACTERS, MAX_ROWS
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError

logger = logging.getLogger(__name__)


class LabelColumn:
    def __init__(
        self, source: str, reading: Reading, known: Sequence[str], commas_separate: bool = False
    ) -> None:
        self.source, self._reading = source, reading
        self._known, self._commas_separate = known, commas_separate
        self._cells: list[str] = []
        self._spellings: dict[str, str] = {}  # so that equal cells share one string
        self._spellings_to_check_at = MAX_CATEGORIES

    def extend(self, values: Sequence[Any]) -> None:
        cells = [self._spellings.setdefault(cell, cell) for cell in map(cell_text, values)]
        longest = max(cells, key=len)
        if len(longest) > MAX_LABEL_CHARACTERS:
            raise UserError(
                f"{self.source}, row {len(self._cells) + cells.index(longest) + 1}: "
                f"the label is over the limit of {MAX_LABEL_CHARACTERS:,} characters"
            )
        self._cells += cells
        if len(self._cells) > MAX_ROWS:
            raise UserError(f"{self.source} has more rows than the limit of {MAX_ROWS:,}: train on a sample")
        # A column of ids is refused long before its end.
        if len(self._spellings) > self._spellings_to_check_at:
            self._read_spellings()
            self._spellings_to_check_at *= 2

    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self._spellings)

    def resolve(self, titles: Sequence[str]) -> tuple[list[str], Reading]:
        """Returns each row's label, empty if it has none, and the reading with the paths' separator settled."""
        label_of, separator = self._read_spellings()
        self._report(label_of, Counter(compress(self._cells, titles)))
        labels = [label_of[cell].name for cell in self._cells]
        return labels, replace(self._reading, category_separator=separator)

    def _read_spellings(self) -> tuple[dict[str, Label], str]:
        rules = LabelRules(self._spellings, self._reading, self._known, self._commas_separate)
        label_of = {cell: rules.read(cell) for cell in self._spellings}
        if len({label_key(label.name) for label in label_of.values() if label.name}) > MAX_CATEGORIES:
            raise UserError(
                f"{self.source} has more categories than the limit of {MAX_CATEGORIES:,}: "
                "check --label-column, or cut paths with --category-depth"
            )
        if self._reading.category_depth and not rules.has_paths:
            logger.warning(
                "%s: --category-depth cuts nothing, since no label has %r. Name what is between the levels with "
                "--category-separator.",
                self.source,
                rules.separator,
            )
        return label_of, rules.separator

    def _report(self, label_of: dict[str, Label], titled_rows: Counter[str]) -> None:
        skipped = Counter({"no text": len(self._cells) - titled_rows.total()})
        several, example = 0, ""
        for cell, count in titled_rows.items():
            label = label_of[cell]
            if not label.name:
                skipped["a placeholder or an ignored label" if label.has_placeholder else "no label"] += count
            elif label.paths > 1:
                several, example = several + count, example or label.name
        reasons = [f"{count} with {reason}" for reason, count in skipped.items() if count]
        if reasons:
            logger.info("%s: rows left out: %s.", self.source, ", ".join(reasons))
        if several:
            message = "%s: %d rows have several categories, and take the deepest, such as %r."
            logger.info(message, self.source, several, example)
