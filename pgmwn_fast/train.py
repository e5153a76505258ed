"""Train a categorizer on labelled product titles, and list the labels that look wrong."""

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.data_options import add_data_options, read_inputs
from pgmwn_fast.disk import writing_to
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.recipes import DEFAULT_METHOD
from pgmwn_fast.report.outputs import refuse_to_replace
from pgmwn_fast.report.run_folder import ROWS_OF, RunFolder, default_run_folder
from pgmwn_fast.settings import Settings
from pgmwn_fast.settings_file import add_settings_option, option_values, with_settings_file, write_settings
from pgmwn_fast.training_options import METHOD_HELP, add_training_options, settings_from

if TYPE_CHECKING:
    from pgmwn_fast.data.splitting import Inputs
    from pgmwn_fast.models.saved import ModelCard
    from pgmwn_fast.tasks.run import Run

# These leave the mathematics as it is: a run does not store them, and may be resumed with others.
_INCIDENTAL = ("out", "tensorboard", "checkpoint-seconds", "micro-batch-size", "rank-timeout")
_LONGEST_TIMEOUT = 86_400
_FOR_REVIEW = ("label_audit.csv", "unlabelled.csv")


def _identity(options: dict[str, Any], inputs: "Inputs", start: "ModelCard | None") -> dict[str, Any]:
    """A file counts by its rows and not by its name, so it may be moved."""
    from pgmwn_fast.report.digests import digest

    parts = {"data": inputs.data, "valid": inputs.valid, "test": inputs.test, "meta-data": inputs.trusted}
    rows = parts | {"corrections": inputs.data.reviewed, "init-from": start}
    return {
        **{
            f"--{name}": value
            for name, value in options.items()
            if not isinstance(value, Path) and name not in rows
        },
        **{f"{ROWS_OF} --{name}": digest(part) for name, part in rows.items() if part is not None},
    }


def _card_of(folder: Path) -> "ModelCard":
    with _lasting_objects():
        from pgmwn_fast.models.saved import read_card

    return read_card(folder)


def _corrected(inputs: "Inputs", paths: Sequence[Path], start: "ModelCard | None") -> "Inputs":
    from pgmwn_fast.data.corrections import with_corrections

    # The model may have categories that were added since, and that no row has yet.
    return replace(inputs, data=with_corrections(inputs.data, paths, start.categories if start else ()))


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector from walking, again and again, the millions of objects that imports make."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _train(parser: Parser, argv: Sequence[str] | None, arguments: argparse.Namespace) -> None:
    arguments = with_settings_file(parser, arguments, argv)
    settings = settings_from(arguments, arguments.method, arguments.seed)
    options = {
        name: value for name, value in option_values(parser, arguments).items() if name not in _INCIDENTAL
    }
    if not 0 < arguments.rank_timeout <= _LONGEST_TIMEOUT:
        raise UserError(f"--rank-timeout must be above 0 and at most a day, not {arguments.rank_timeout}")
    out = arguments.out or default_run_folder(arguments.resume)
    refuse_to_replace(out, {"--init-from": [arguments.init_from]})
    for name in _FOR_REVIEW:
        refuse_to_replace(out / name, {"--corrections": arguments.corrections or ()})
    inputs, start = read_inputs(arguments), arguments.init_from and _card_of(arguments.init_from)
    if arguments.corrections:
        inputs = _corrected(inputs, arguments.corrections, start)
    identity = _identity(options, inputs, start)
    folder = RunFolder(out, identity)

    with _lasting_objects():  # seconds of imports, so only once the input has passed
        from pgmwn_fast.training.ranks import started_ranks

    with ExitStack() as claim:

        def claim_folder() -> bool:
            claim.enter_context(folder.claimed(arguments.resume, arguments.overwrite))
            if is_finished := arguments.resume and folder.is_finished():
                print(f"This run has already finished. Its results are in {folder.path}")
            return not is_finished

        with started_ranks(settings.device, arguments.rank_timeout) as ranks:
            if ranks.any(ranks.from_first(lambda: identity) != identity):
                raise UserError(
                    "the processes were given different options or rows: give each machine the same"
                )
            if not ranks.from_first(claim_folder):
                return
            with _lasting_objects():
                from pgmwn_fast.tasks import finishing, fitting

            trained = fitting.train(inputs, settings, folder.checkpoints, ranks)
        if not ranks.is_first:
            return
        run = finishing.finish(trained)
        run.metrics |= {"method": arguments.method, "synthetic_data": arguments.data is None}
        if not arguments.init_from:
            encoder = run.metrics["settings"]["encoder"]
            options["encoder"] = Path(encoder) if Path(encoder).is_dir() else encoder
        with writing_to(folder.path), folder.results() as staging:
            run.save(staging)
            write_settings(staging / "settings.toml", options)
    _print_results(run, folder.path)


def _print_results(run: "Run", folder: Path) -> None:
    for part in ("valid", "test"):
        if run.metrics[part] is not None:
            scores = (
                f"{name} {value:.3f}" for name, value in run.metrics[part].items() if isinstance(value, float)
            )
            print(f"{part}:", ", ".join(scores))
    print(f"The model, metrics.json and label_audit.csv are in {folder}")
    if unlabelled := run.findings.data.unlabelled:
        print(f"unlabelled.csv has suggestions for the {len(unlabelled)} rows with no label.")
    print(f"Open {folder / 'report.html'} in a browser to see the results.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    add_data_options(parser)
    add_training_options(parser)
    add = parser.add_argument
    add("--method", default=DEFAULT_METHOD, metavar="NAME", help=f"{METHOD_HELP} (default: %(default)s)")
    add("--init-from", type=Path, metavar="DIR", help="start from this model, whose categories match by name")
    corrections_help = "label_audit.csv or unlabelled.csv, with reviewed_category filled in"
    add("--corrections", type=Path, nargs="+", action="extend", metavar="FILE", help=corrections_help)
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for the model and its results (default: a new pgmwn-run)")
    add("--overwrite", action="store_true", help="replace the run in --out, once the new one has succeeded")
    add("--resume", action="store_true", help="go on from where the same command was stopped")
    add(
        "--checkpoint-seconds",
        type=float,
        default=Settings.checkpoint_seconds,
        metavar="S",
        help="save this often, and after epochs (default: %(default)s)",
    )
    timeout_help = "under torchrun, stop if another process is silent this long (default: %(default)s)"
    add("--rank-timeout", type=float, default=300, metavar="S", help=timeout_help)
    add("--tensorboard", metavar="DIR", help="log each epoch's loss and scores there")
    add_settings_option(parser)
    return run_command(parser, partial(_train, parser, argv), argv)


if __name__ == "__main__":
    sys.exit(main())
