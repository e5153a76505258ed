"""Applies a saved model to a file."""

import csv
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from pgmwn_fast.data.table import Table, join_text
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.training.hardware import choose_device, mixed_precision

_CHUNK_ROWS = 4096


def open_model(folder: Path, device_name: str | None, amp: bool) -> TrainedModel:
    device = choose_device(device_name)
    model = TrainedModel.load(folder, device)
    model.classifier.precision = mixed_precision(device) if amp else None
    return model


def write_predictions(
    model: TrainedModel, table: Table, text_columns: Sequence[str], out: Path, top_k: int
) -> int:
    """Copies every row with its predictions, a chunk at a time, and returns the number of rows.

    A row with no text gets empty cells.
    """
    columns, top_k = table.text_columns(text_columns), min(top_k, len(model.card.categories))
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    added = [name + suffix for suffix in suffixes for name in ("predicted_category", "confidence")]
    rows = 0
    with out.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*(f"input_{name}" if name in added else name for name in table.header), *added])
        while records := list(islice(table.records, _CHUNK_ROWS)):
            texts = [join_text(record, columns) for record in records]
            probabilities, indices = model.top_categories(model.tokenize(texts), top_k)
            for record, text, *best in zip(
                records, texts, indices.tolist(), probabilities.tolist(), strict=True
            ):
                for index, probability in zip(*best, strict=True):
                    record += [model.card.categories[index], f"{probability:.4f}"] if text else ["", ""]
            writer.writerows(records)
            rows += len(records)
    return rows
