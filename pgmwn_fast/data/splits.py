"""Holds a run's training, validation, test and trusted rows, each tokenised once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.fields import tokenize_fields
from pgmwn_fast.data.labels import category_indices, category_texts
from pgmwn_fast.data.splitting import Inputs, Partition
from pgmwn_fast.data.token_cache import cached_tokens
from pgmwn_fast.data.tokens import Tokens, distinct_ids, tokenize
from pgmwn_fast.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Labelled rows with their tokens and their categories' indices."""

    catalogue: Catalogue
    tokens: Tokens
    targets: np.ndarray
    is_held_out: bool = False
    """Whether the split drew these rows from the main file. Otherwise the user gave them."""

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Splits:
    data: Split
    """Every labelled row of the main file, those that are held out too."""
    training_rows: np.ndarray
    """Indices into `data`."""
    held_out_rows: np.ndarray
    """Indices into `data` of the rows that the split drew. They are scored first, and learned after that."""
    valid: Split
    """It may be empty."""
    test: Split | None
    """See `Inputs.final_test`."""
    trusted: Split | None
    """The rows for meta batches."""
    names: Tokens
    """What the encoder reads for each category."""

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        partition: Partition,
        categories: Sequence[str],
        tokenizer: Any,
        max_tokens: int,
        reads_details: bool = False,
    ) -> "Splits":
        """Tokenises each file. Rows that are held out of the main file share its tokens."""

        def from_file(catalogue: Catalogue, name: str) -> Split:
            targets = label_targets(catalogue, categories, name)
            if reads_details and catalogue.fields:
                tokens = tokenize_fields(catalogue.fields, max_tokens, partial(cached_tokens, tokenizer))
            else:
                tokens = cached_tokens(tokenizer, catalogue.titles, max_tokens, catalogue.queries)
            return Split(catalogue, tokens, targets)

        def from_data(catalogue: Catalogue) -> Split:
            rows = np.searchsorted(inputs.data.row_numbers, catalogue.row_numbers)
            is_drawn = len(inputs.held_out_rows(catalogue)) > 0
            return Split(catalogue, data.tokens.select(rows), data.targets[rows], is_drawn)

        data, test = from_file(inputs.data, "--data"), None
        valid = from_file(inputs.valid, "--valid") if inputs.valid else from_data(partition.valid)
        test_rows = inputs.final_test(partition)
        if test_rows:
            test = from_file(inputs.test, "--test") if inputs.test else from_data(test_rows)
        trusted = from_file(inputs.trusted, "--meta-data") if inputs.trusted else None
        if trusted and trusted.targets.min() >= len(categories):
            raise UserError("no label of --meta-data occurs in --data")
        untrained = np.setdiff1d(np.arange(len(categories)), data.targets[partition.training_rows])
        if len(untrained):
            label = categories[untrained[0]]
            raise UserError(f"the column 'split' marks no row with the label {label!r} as train")
        names = tokenize(tokenizer, category_texts(categories, inputs.data.reading), max_tokens)
        held_out_rows = np.union1d(*map(inputs.held_out_rows, (partition.valid, partition.test)))
        return cls(data, partition.training_rows, held_out_rows, valid, test, trusted, names)

    @property
    def learned_rows(self) -> np.ndarray:
        """Returns the rows that the saved model learns from: the training rows, then the held-out ones."""
        return np.concatenate([self.training_rows, self.held_out_rows])

    @property
    def test_includes_valid(self) -> bool:
        """Tells whether the validation rows are among the test rows."""
        return bool(
            self.valid and self.test and self.test.is_held_out and len(self.test) == len(self.held_out_rows)
        )

    def token_ids(self) -> np.ndarray:
        """Returns the distinct ids in all the rows and names."""
        parts = filter(None, (self.data, self.valid, self.test, self.trusted))
        return distinct_ids([self.names, *(part.tokens for part in parts)])


def label_targets(catalogue: Catalogue, categories: Sequence[str], name: str) -> np.ndarray:
    """Returns each row's category as an index, and reports the rows that have none under the file's `name`.

    A label that the model lacks gets an index past its last category, so it can only count as an error.
    """
    targets = category_indices(catalogue.labels, categories)
    skipped = catalogue.rows_read - len(catalogue)
    if skipped:
        message = "%s: skipped %d of %d rows, which have no text or no label."
        logger.info(message, name, skipped, catalogue.rows_read)
    unknown = np.flatnonzero(targets >= len(categories))
    if len(unknown):
        message = "%s: %d rows have a label unseen in training, such as %r."
        logger.warning(message, name, len(unknown), catalogue.labels[unknown[0]])
    return targets
