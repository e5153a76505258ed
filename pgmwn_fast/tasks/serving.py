"""Applies a saved model to a file."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pgmwn_fast.data.cells import join_text
from pgmwn_fast.data.choice import describe_choice
from pgmwn_fast.data.columns import ID_NAMES
from pgmwn_fast.data.formats.source import FileOptions
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.table import open_table
from pgmwn_fast.data.writing import chunked, write_table
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.training.hardware import choose_device, mixed_precision

logger = logging.getLogger(__name__)


def open_model(folder: Path, device_name: str | None, amp: bool) -> TrainedModel:
    device = choose_device(device_name)
    model = TrainedModel.load(folder, device)
    model.classifier.precision = mixed_precision(device) if amp else None
    return model


def write_predictions(
    model: TrainedModel,
    data: Path,
    out: Path,
    reading: Reading,
    options: FileOptions,
    top_k: int,
    exact: bool,
) -> int:
    """Copies every row with its predictions, a chunk at a time, and returns the number of rows."""
    table = open_table(
        data, [*reading.text_names(), reading.label_names(), ID_NAMES], options, every_column=True
    )
    columns = [table.require(names, "--text-column") for names in reading.text_names()]
    describe_choice(table, reading, [table.header[column] for column in columns])
    top_k = min(top_k, len(model.card.categories))
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    added = [name + suffix for suffix in suffixes for name in ("predicted_category", "confidence")]
    rows = rows_without_text = 0

    def predicted() -> Iterator[list[Any]]:
        nonlocal rows, rows_without_text
        for records in chunked(table.records(), added_cells=len(added)):
            texts = [join_text([record[column] for column in columns]) for record in records]
            rows, rows_without_text = rows + len(texts), rows_without_text + texts.count("")
            answers = _answers(model, list(filter(None, texts)), top_k)
            for record, text in zip(records, texts, strict=True):
                yield [*record, *(next(answers) if text else [None] * len(added))]

    changed = write_table(out, [*_renamed(table.header, added), *added], predicted(), exact)
    if rows_without_text:
        logger.info("%d rows have no text, and get no prediction.", rows_without_text)
    if changed:
        logger.info(
            "%d cells that a spreadsheet would run as formulas got a leading apostrophe. "
            "To leave them as they are, add --exact or write .xlsx or .jsonl.",
            changed,
        )
    return rows


def _answers(model: TrainedModel, texts: list[str], top_k: int) -> Iterator[list[Any]]:
    """For each text: its best category, that one's confidence, the second best, and so on."""
    probabilities, indices = model.top_categories(model.tokenize(texts), top_k)
    for best in zip(indices.tolist(), probabilities.tolist(), strict=True):
        pairs = zip(*best, strict=True)
        yield [cell for index, share in pairs for cell in (model.card.categories[index], round(share, 4))]


def _renamed(header: list[str], added: list[str]) -> list[str]:
    """The input's own predictions, from an earlier run, stay under other names."""
    names = list(header)
    for index, name in enumerate(header):
        if name in added:
            while name in added or name in names:
                name = f"input_{name}"
            names[index] = name
    return names
