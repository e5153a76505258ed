"""Score saved models on labelled titles or pairs, and print the metrics as JSON."""

import argparse
import json
import sys
from collections.abc import Sequence

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.model_options import add_model_options, open_models


def _evaluate(arguments: argparse.Namespace) -> None:
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.formats.source import FileOptions
    from pgmwn_fast.tasks.scoring import label_indices, score_catalogue

    models, gains = open_models(arguments)
    card = models.card
    reading = card.reading.for_other_file(
        arguments.text_column, arguments.label_column, arguments.query_column
    )
    options = FileOptions(arguments.encoding, arguments.sheet, arguments.products)
    data = read_catalogue(arguments.data, reading, options, card.categories).part("test")
    metrics, _ = score_catalogue(models, data, label_indices(data, card.categories, "--data"), gains)
    print(json.dumps(metrics, indent=2))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    add_model_options(parser)
    parser.add_columns("as in training", with_label=True)
    return run_command(parser, _evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())
