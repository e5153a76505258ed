"""Write a model as ONNX, with its tokenizer, categories and calibration, to serve it without torch."""

import argparse
from collections.abc import Sequence

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.model_options import add_copy_flags, model_copy
from pgmwn_fast.data.io.outputs import refuse_saved_model


def _export(arguments: argparse.Namespace) -> None:
    refuse_saved_model(arguments.out)
    with model_copy(arguments) as staging:
        from pgmwn_fast.inference.onnx_export import export_onnx

        export_onnx(arguments.model, staging)
    print(f"model.onnx, tokenizer.json and serving.json are in {arguments.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    add_copy_flags(parser)
    return run_command(parser, _export, argv)
