"""Writes results beside their place and moves them in when whole, so that a failed run loses nothing."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from pgmwn_fast.errors import UserError


def free_run_folder() -> Path:
    names = (Path("pgmwn-run" if number == 1 else f"pgmwn-run-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """An empty folder whose entries replace their namesakes in `folder` if the block succeeds."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            yield Path(name)
            for entry in sorted(Path(name).iterdir()):
                if (folder / entry.name).is_dir():
                    shutil.move(folder / entry.name, Path(name) / f"replaced-{entry.name}")
                entry.replace(folder / entry.name)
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
