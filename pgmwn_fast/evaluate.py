"""Score a saved model on labelled titles, and print the metrics as JSON."""

import argparse
import json
import sys
from collections.abc import Sequence

from pgmwn_fast.command_line import Parser, run_command


def _evaluate(arguments: argparse.Namespace) -> None:
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.formats.source import FileOptions
    from pgmwn_fast.tasks.scoring import score, to_examples
    from pgmwn_fast.tasks.serving import open_model

    model = open_model(arguments.model, arguments.device, arguments.amp)
    reading = model.card.reading.for_other_file(arguments.text_column, arguments.label_column)
    options = FileOptions(arguments.encoding, arguments.sheet)
    data = read_catalogue(arguments.data, reading, options, model.card.categories)
    print(json.dumps(score(model, to_examples(model, data, "--data")), indent=2))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    parser.add_model_and_data()
    parser.add_columns("as in training", with_label=True)
    parser.add_hardware()
    return run_command(parser, _evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())
