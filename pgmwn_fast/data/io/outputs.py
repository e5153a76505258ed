"""Writes results beside their place and moves them in when whole, so that a failed run loses nothing."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pgmwn_fast.data.io.disk import flush_to_disk
from pgmwn_fast.errors import UserError

_MODEL_CARD = "model.json"


def move_into(folder: Path, staging: Path) -> None:
    """Moves the entries of `staging` over their namesakes in `folder`."""
    for path in staging.rglob("*"):
        if path.is_file():
            flush_to_disk(path)
    # A model opens only with its card. So, stopped half way, the folder does not open as a mix of two models.
    if (staging / _MODEL_CARD).exists():
        (folder / _MODEL_CARD).unlink(missing_ok=True)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == _MODEL_CARD):
        if (folder / entry.name).is_dir():
            shutil.move(folder / entry.name, staging / f"replaced-{entry.name}")
        entry.replace(folder / entry.name)


def refuse_to_replace(out: Path, inputs: Mapping[str, Iterable[Path | None]]) -> None:
    """Refuses an `out` that is one of the `inputs`, which are listed by their flag. Nothing overrides this."""
    for option, paths in inputs.items():
        if out.exists() and any(path and path.exists() and path.samefile(out) for path in paths):
            raise UserError(f"{out} was given as {option}, and is never replaced: choose another --out")


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose entries replace their namesakes in `folder` if the block succeeds."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            yield Path(name)
            move_into(folder, Path(name))
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty, so the block succeeded
                folder.rmdir()


@contextmanager
def output_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file: give a folder")
    if not overwrite and folder.exists() and any(folder.iterdir()):
        raise UserError(f"--out {folder} already exists and is not empty: choose another, or add --overwrite")
    with _staging(folder) as staging:
        yield staging


@contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is not a plain file: give a file name")
    if not overwrite and path.exists() and path.stat().st_size:
        raise UserError(f"--out {path} already exists: choose another, or add --overwrite")
    with _staging(path.parent) as staging:
        yield staging / path.name
