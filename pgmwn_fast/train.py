"""Train a categorizer on labelled product titles, and list the labels that look wrong."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.data_options import add_data_options, read_inputs
from pgmwn_fast.recipes import DEFAULT_METHOD
from pgmwn_fast.report.outputs import free_run_folder, output_folder
from pgmwn_fast.training_options import METHOD_HELP, add_training_options, settings_from


def _train(arguments: argparse.Namespace) -> None:
    settings = settings_from(arguments, arguments.method, arguments.seed)
    out = arguments.out or free_run_folder()
    with output_folder(out, arguments.overwrite) as folder:
        inputs = read_inputs(arguments)

        from pgmwn_fast.report.audit import write_audit
        from pgmwn_fast.tasks.fitting import fit  # seconds of imports, so only once the input has passed

        run = fit(inputs, settings)
        run.model.save(folder)
        write_audit(folder / "label_audit.csv", inputs.data, run.audit, run.model.card.categories)
        metrics = run.metrics | {"method": arguments.method, "synthetic_data": arguments.data is None}
        (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
    for part in ("valid", "test"):
        if run.metrics[part] is not None:
            print(f"{part}:", ", ".join(f"{name} {value:.3f}" for name, value in run.metrics[part].items()))
    print(f"The model, metrics.json and label_audit.csv are in {out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    add_data_options(parser)
    add_training_options(parser)
    add = parser.add_argument
    add("--method", default=DEFAULT_METHOD, metavar="NAME", help=f"{METHOD_HELP} (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for the model and its results (default: a new pgmwn-run)")
    add("--overwrite", action="store_true", help="replace the run in --out, once the new one has succeeded")
    return run_command(parser, _train, argv)


if __name__ == "__main__":
    sys.exit(main())
