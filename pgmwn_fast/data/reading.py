"""Describes how a file's columns become titles and labels. A model remembers this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pgmwn_fast.data.columns import LABEL_NAMES, QUERY_NAMES, RELEVANCE_NAMES, TEXT_NAMES
from pgmwn_fast.errors import UserError


@dataclass(frozen=True)
class Reading:
    """The columns and the label rules, as JSON values. A column that is not named is found by its usual names."""

    text_columns: Sequence[str] = ()
    label_column: str | Sequence[str] | None = None
    """Several columns are the levels of one path."""
    group_column: str | None = None
    """Rows with one value here stay on one side of a split."""
    found_by_name: Sequence[str] = ()
    """The columns above that the user did not name. Another file may have them under another usual name."""
    category_depth: int | None = None
    category_separator: str | None = None
    """Between the levels of a path. If None, the labels decide."""
    ignored_labels: Sequence[str] = ()
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """What the encoder reads in place of a label."""
    has_queries: bool = False
    """The rows are query-product pairs, and the label is their relevance."""
    query_column: str | None = None
    # The repr is what --resume compares, so it has the same fields in every release.
    detail_columns: Sequence[str] = field(default=(), repr=False)
    """The text columns beside the title, if a model reads them as `Fields`. A file to categorize may lack them."""

    def __post_init__(self) -> None:
        if self.label_column is not None and not isinstance(self.label_column, str):
            levels = tuple(self.label_column)
            object.__setattr__(self, "label_column", levels[0] if len(levels) == 1 else levels or None)
        if self.category_depth is not None and self.category_depth < 1:
            raise UserError(f"--category-depth must be at least 1, not {self.category_depth}")
        if self.category_separator is not None and not self.category_separator.strip():
            raise UserError("--category-separator must not be blank")

    def text_names(self) -> list[Sequence[str]]:
        """Lists, for each text column, the names that it may have, best first."""
        return [self._names(column, TEXT_NAMES) for column in self.text_columns] or [TEXT_NAMES]

    def absent_details(self, is_present: Callable[[str], bool]) -> list[str]:
        return [name for name in self.text_columns if name in self.detail_columns and not is_present(name)]

    def takes_details(self) -> bool:
        """Tells whether a product's brand, colour, bullets and description follow its title."""
        return self.has_queries and self.may_choose_text()

    def label_names(self) -> list[Sequence[str]]:
        """Lists, for each label column, the names that it may have, best first."""
        if self.label_column is None or isinstance(self.label_column, str):
            return [self._names(self.label_column, RELEVANCE_NAMES if self.has_queries else LABEL_NAMES)]
        return [(column,) for column in self.label_column]

    def may_choose_text(self) -> bool:
        """Tells whether the text's column is left to the reader."""
        return all(column in self.found_by_name for column in self.text_columns)

    def may_choose_label(self) -> bool:
        return not self.label_column or self.label_column in self.found_by_name

    def query_names(self) -> Sequence[str]:
        return self._names(self.query_column, QUERY_NAMES)

    def with_columns(self, text_columns: Sequence[str], label_columns: Sequence[str]) -> "Reading":
        """Returns this reading with the columns that a file turned out to have."""
        text_columns = text_columns[:1] if self.takes_details() else text_columns
        found = [*self.found_by_name, *(() if self.text_columns else text_columns)]
        found += [] if self.label_column or len(label_columns) > 1 else label_columns
        return replace(
            self, text_columns=tuple(text_columns), label_column=label_columns, found_by_name=tuple(found)
        )

    def for_other_file(
        self,
        text_columns: Sequence[str] | None = None,
        label_column: Sequence[str] | None = None,
        query_column: str | None = None,
    ) -> "Reading":
        """Adapts this reading to a file that is not split, and whose columns the user may name anew."""
        named = [
            *(text_columns or ()),
            *([label_column] if isinstance(label_column, str) else label_column or ()),
        ]
        return replace(
            self,
            text_columns=text_columns or self.text_columns,
            label_column=label_column or self.label_column,
            query_column=query_column or self.query_column,
            group_column=None,
            found_by_name=[name for name in self.found_by_name if name not in named],
        )

    def _names(self, column: str | None, usual: Sequence[str]) -> Sequence[str]:
        if not column:
            return usual
        return (column, *usual) if column in self.found_by_name else (column,)


DEFAULT_READING = Reading()
