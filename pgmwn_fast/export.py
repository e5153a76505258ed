"""Write a model as ONNX, with its tokenizer, categories and calibration, to serve it without torch."""

import argparse
import sys
from collections.abc import Sequence

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.errors import UserError
from pgmwn_fast.model_options import add_copy_options, model_copy


def _export(arguments: argparse.Namespace) -> None:
    if (arguments.out / "model.json").exists():
        raise UserError(f"--out {arguments.out} holds a saved model: choose another folder")
    with model_copy(arguments) as staging:
        from pgmwn_fast.models.onnx_export import export_onnx
        from pgmwn_fast.tasks.ensemble import open_model

        export_onnx(open_model(arguments.model, "cpu", amp=False), staging)
    print(f"model.onnx, tokenizer.json and serving.json are in {arguments.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    add_copy_options(parser)
    return run_command(parser, _export, argv)


if __name__ == "__main__":
    sys.exit(main())
