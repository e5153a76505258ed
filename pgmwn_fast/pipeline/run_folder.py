"""Guards the folder of a training run: who may write to it, and whether a run in it can be resumed."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pgmwn_fast.data.io.outputs import move_into, output_file
from pgmwn_fast.data.io.ownership import RUN_FILES, refuse_losses
from pgmwn_fast.errors import UserError

_WORK = "pgmwn-checkpoints"
_IDENTITY = "identity.json"
_UNUSED = "the version of pgmwn_fast"  # in the checkpoints of format 1
ROWS_OF = "the rows of"
"""Starts the names in an identity whose values are digests, and mean nothing to a reader."""

logger = logging.getLogger(__name__)


def default_run_folder(resume: bool) -> Path:
    """Returns the first free one of pgmwn-run, pgmwn-run-2 and so on, or to resume, the one before it."""
    previous, name, number = None, Path("pgmwn-run"), 1
    while name.exists():
        number += 1
        previous, name = name, Path(f"pgmwn-run-{number}")
    return previous if resume and previous else name


class RunFolder:
    """Keeps all that a run writes in `checkpoints` while it lasts, and moves its results out when they are whole."""

    _TO_GO_ON = "Add --resume to the same command to go on."
    _TO_START_AGAIN = "start again with --overwrite in place of --resume"

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        resume: bool,
        overwrite: bool,
        corrections: Sequence[Path] = (),
    ) -> None:
        """Touches nothing yet. `identity` holds, as JSON values by name, all that decides the results.

        Reviews in the folder may be replaced if the run has them among its `corrections`.
        """
        self._corrections = corrections
        self.path, self.checkpoints = path, path / _WORK
        self.identity = json.loads(json.dumps(identity))  # as it will be read back
        self._resume, self._overwrite, self._is_published = resume, overwrite, False
        self.was_finished = False
        """Whether `claimed` found the results of the run that was to be resumed."""

    def _is_finished(self) -> bool:
        """Tells whether this very run has already left its results here."""
        return not self._has_checkpoints() and self._changes_since(self.path) == []

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder for the block, or refuses one that holds another run."""
        import filelock  # slow enough to show in --help

        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file: give a folder")
        is_new = not self.path.exists()
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.checkpoints / "lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"another run is writing to {self.path}: wait for it, or choose another --out"
            ) from None
        with ExitStack() as cleanup:
            cleanup.callback(self._tidy, is_new)
            cleanup.callback(lock.release)
            self._prepare(self._resume, self._overwrite)
            self.was_finished = self._resume and self._is_finished()
            yield

    @contextmanager
    def results(self) -> Iterator[Path]:
        """Yields an empty folder, whose entries replace their namesakes in the run's if the block succeeds."""
        staging = self.checkpoints / "results"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            shutil.copy(self.checkpoints / _IDENTITY, staging)
            move_into(self.path, staging, self._corrections)
            self._is_published = True
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _has_checkpoints(self) -> bool:
        return (self.checkpoints / _IDENTITY).exists() and any(self.checkpoints.glob("*.safetensors"))

    def _prepare(self, resume: bool, overwrite: bool) -> None:
        if resume and (self.checkpoints / _IDENTITY).exists():
            self._refuse_changes_since(self.checkpoints)
            refuse_losses(self.path, RUN_FILES, self._corrections)
            return
        if resume and self._is_finished():
            return
        if not overwrite:
            if self._has_checkpoints():
                raise UserError(
                    f"--out {self.path} holds an unfinished run: add --resume to go on, or --overwrite to start again"
                )
            if resume:
                self._refuse_changes_since(self.path)
            if any(entry != self.checkpoints for entry in self.path.iterdir()):
                raise UserError(
                    f"--out {self.path} already exists and is not empty: choose another, or add --overwrite"
                )
        refuse_losses(self.path, RUN_FILES, self._corrections)
        if resume:
            logger.info("%s has no checkpoint, so the run starts from the beginning.", self.path)
        self._start_anew()

    def _start_anew(self) -> None:
        for stale in self.checkpoints.glob("*.safetensors"):
            stale.unlink()
        with output_file(self.checkpoints / _IDENTITY, overwrite=True) as staged:
            staged.write_text(json.dumps(self.identity, indent=2) + "\n", encoding="utf-8")

    def _tidy(self, is_new: bool) -> None:
        if self._has_checkpoints() and not self._is_published:
            logger.info("The work so far is kept in %s. %s", self.path, self._TO_GO_ON)
            return
        (self.checkpoints / _IDENTITY).unlink(missing_ok=True)  # first, as the rest means nothing without it
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it is not empty, so the run succeeded
                self.path.rmdir()

    def _changes_since(self, folder: Path) -> list[str] | None:
        """Lists how this run differs from the one that `folder` records, or None if it records none."""
        path = folder / _IDENTITY
        if not path.exists():
            return None
        try:
            before, now = dict(json.loads(path.read_bytes())), self.identity
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}): start again with --overwrite") from error
        before = {name: False for name in now if now[name] is False} | before  # a switch of a later release
        return [
            f"{name} changed"
            if name.startswith(ROWS_OF)
            else f"{name} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
            for name in now | before
            if before.get(name) != now.get(name) and name != _UNUSED
        ]

    def _refuse_changes_since(self, folder: Path) -> None:
        changes = self._changes_since(folder)
        if changes:
            raise UserError(
                f"cannot resume the run in {self.path}: {'; '.join(changes)}. "
                f"Undo that, or {self._TO_START_AGAIN}"
            )


class CheckpointFolder(RunFolder):
    """Holds a run's checkpoints alone, while it is unfinished. Other files in the folder are left as they are."""

    _TO_GO_ON = "Call fit in the same way to go on."
    _TO_START_AGAIN = f"start again by deleting its {_WORK}"

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        super().__init__(path, identity, resume=False, overwrite=False)

    def finished(self) -> None:
        """Lets `claimed` delete the checkpoints."""
        self._is_published = True

    def _prepare(self, resume: bool, overwrite: bool) -> None:
        if self._has_checkpoints():
            self._refuse_changes_since(self.checkpoints)
        else:
            self._start_anew()


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else repr(value)
