"""Gathers a label column within the limits, and turns it into each row's category."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.label_rules import LabelRules
from pgmwn_fast.data.labels import label_key, split_levels
from pgmwn_fast.data.limits import MAX_CATEGORIES, MAX_LABEL_CHARACTERS, MAX_ROWS
from pgmwn_fast.data.platforms import Platform
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError

logger = logging.getLogger(__name__)


def label_cells(records: Sequence[Sequence[Any]], start: int, count: int) -> list[Any]:
    """Takes each record's label from `count` cells at `start`. Several cells are the levels of a path."""
    if count == 1:
        return [record[start] for record in records]
    paths = ([cell_text(cell).strip() for cell in record[start : start + count]] for record in records)
    return [[levels] if any(levels) else "" for levels in paths]


class LabelColumn:
    def __init__(
        self, source: str, reading: Reading, known: Sequence[str], platform: Platform | None = None
    ) -> None:
        self.source, self._reading = source, reading
        self._known, self._platform = known, platform
        self._cells: list[str] = []
        self._spellings: dict[str, str] = {}  # so that equal cells share one string
        self._spellings_to_check_at = MAX_CATEGORIES

    def extend(self, values: Sequence[Any]) -> None:
        cells = list(map(cell_text, values))
        cells = list(map(self._spellings.setdefault, cells, cells))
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
        rules = self._read_spellings()
        name_of = {cell: label.name for cell, label in rules.labels.items()}
        labels = list(map(name_of.__getitem__, self._cells))
        if self._reading.category_depth and not rules.has_paths:
            logger.warning(
                "%s: --category-depth cuts nothing, since no label has %r. Name what is between the levels with "
                "--category-separator.",
                self.source,
                rules.separator,
            )
        self._report(rules, Counter(compress(self._cells, titles)))
        if rules.has_paths and not self._reading.category_depth:
            labels = self._without_own_names(labels, titles, rules)
        return labels, replace(self._reading, category_separator=rules.separator)

    def _read_spellings(self) -> LabelRules:
        rules = LabelRules(self._cells, self._reading, self._known, self._platform)
        if len({label_key(label.name) for label in rules.labels.values() if label.name}) > MAX_CATEGORIES:
            raise UserError(
                f"{self.source} has more categories than the limit of {MAX_CATEGORIES:,}: "
                "check --label-column, or cut paths with --category-depth"
            )
        return rules

    def _without_own_names(self, labels: list[str], titles: Sequence[str], rules: LabelRules) -> list[str]:
        """Drops the last level of paths that end in the product itself, as a page's breadcrumbs do."""
        some_title = dict(compress(zip(labels, titles, strict=True), titles))
        levels = {label: split_levels(label, rules.separator) or [""] for label in some_title}
        own = {label for label, title in some_title.items() if _is_own_name(levels[label][-1], title)}
        own = {label for label in own if not rules.is_known(label)}
        rows = [row for row, label in enumerate(labels) if label in own and titles[row]] if own else []
        own -= {labels[row] for row in rows if not _is_own_name(levels[labels[row]][-1], titles[row])}
        count = sum(labels[row] in own for row in rows)
        # A few products are named just like their category. And a path with many rows is a category.
        if len(own) < 2 or 20 * len(own) < len(levels) or count > 5 * len(own):
            return labels
        parent = {label: rules.cut(label, len(levels[label]) - 1) for label in own}
        message = "%s: %d paths end in the product's own name, which is dropped, as from %r."
        logger.info(message, self.source, count, min(own)[:150])
        return [parent.get(label, label) for label in labels]

    def _report(self, rules: LabelRules, titled_rows: Counter[str]) -> None:
        skipped = Counter({"no text": len(self._cells) - titled_rows.total()})
        several, with_sales_text, example, placeholders = 0, 0, "", []
        for cell, count in titled_rows.items():
            label = rules.labels[cell]
            with_sales_text += count * label.has_sales_text
            if not label.name:
                skipped["a placeholder or an ignored label" if label.has_placeholder else "no label"] += count
                placeholders += [cell[:40]] * label.has_placeholder
            elif label.paths > 1:
                several, example = several + count, example or f"{label.name!r} from {cell[:150]!r}"
        reasons = [f"{count} with {reason}" for reason, count in skipped.items() if count]
        if reasons:
            which = f" Those labels include {placeholders[:3]}." if placeholders else ""
            logger.info("%s: rows left out: %s.%s", self.source, ", ".join(reasons), which)
        if several:
            message = "%s: %d rows have several categories, and take the deepest, such as %s."
            logger.info(message, self.source, several, example)
        if with_sales_text:
            logger.info("%s: %d paths end in sales text, which is dropped.", self.source, with_sales_text)


def _is_own_name(leaf: str, title: str) -> bool:
    """Tells whether a path's last level is the title: as it is, cut short with dots, or followed by its variant."""
    start, whole = (re.sub(r"[\W_]+", "", text[:300]).casefold() for text in (leaf, title))
    if not start or not whole:
        return False
    is_cut = leaf.endswith(("...", "\u2026")) and whole.startswith(start)
    return start == whole or is_cut or (start.startswith(whole) and len(title.split()) > 2)
