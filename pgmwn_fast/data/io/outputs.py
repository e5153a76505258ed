"""Writes results beside their place and moves them in when whole, so that a failed run loses nothing."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pgmwn_fast.data.io.disk import flush_to_disk
from pgmwn_fast.data.io.ownership import CARDS, MOVING, TOKENIZER_FILES, refuse_losses
from pgmwn_fast.errors import UserError


def move_into(folder: Path, staging: Path, corrections: Sequence[Path] = ()) -> None:
    """Moves the files of `staging` over an earlier run's in `folder`, and leaves all others there as they are."""
    names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
    cards = [name for name in names if name in CARDS]
    # A tokenizer would open with the files that another one left.
    stale = TOKENIZER_FILES if "model.json" in names else ()
    refuse_losses(folder, [*names, *stale], corrections)
    for name in names:
        flush_to_disk(staging / name)
    # The card goes first and comes last. So, stopped half way, the folder does not open as a mix of two models.
    (folder / MOVING).touch()
    for name in (*cards, *stale):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=cards.__contains__):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(staging / name, folder / name)
    (folder / MOVING).unlink()


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder within `folder`, from which a rename can move files."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            yield Path(name)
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
        move_into(folder, staging)


@contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is not a plain file: give a file name")
    if not overwrite and path.exists() and path.stat().st_size:
        raise UserError(f"--out {path} already exists: choose another, or add --overwrite")
    with _staging(path.parent) as staging:
        yield staging / path.name
        flush_to_disk(staging / path.name)
        (staging / path.name).replace(path)


def refuse_saved_model(folder: Path) -> None:
    """Refuses to export into a model's folder, where the two would be mixed."""
    if (folder / "model.json").exists():
        raise UserError(f"{folder} holds a saved model: choose another folder")
