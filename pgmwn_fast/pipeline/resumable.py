"""Trains into a folder, with checkpoints and on all the processes of `torchrun`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmwn_fast.config import OPTIONS, TrainConfig
from pgmwn_fast.data.io.disk import writing_to
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.pipeline.digests import digest
from pgmwn_fast.pipeline.imports import lasting_objects
from pgmwn_fast.pipeline.inputs import earlier_card
from pgmwn_fast.pipeline.run_folder import ROWS_OF, CheckpointFolder, RunFolder

if TYPE_CHECKING:
    from pgmwn_fast.pipeline.result import TrainResult


def identity_of(
    options: dict[str, Any], config: TrainConfig, inputs: Inputs, name_of: Callable[[str], str] = str
) -> dict[str, Any]:
    """Lists what a resumed run must not change. A file counts by its rows and not by its name, so it may be moved.

    `options` are the values that decide the result, and `name_of` spells a field of `config` as they do.
    """
    contents = {
        name_of("data"): inputs.data,
        name_of("valid"): inputs.valid,
        name_of("test"): inputs.test,
        name_of("meta_data"): inputs.trusted,
        name_of("corrections"): inputs.data.reviewed,
        name_of("init_from"): earlier_card(config),
    }
    values = {
        name: value for name, value in options.items() if not isinstance(value, Path) and name not in contents
    }
    return values | {f"{ROWS_OF} {name}": digest(rows) for name, rows in contents.items() if rows is not None}


def fit_with_checkpoints(config: TrainConfig, inputs: Inputs, path: Path) -> "TrainResult":
    """Trains in this process, or goes on from the checkpoints in `path`. They are deleted once it has finished."""
    from pgmwn_fast.pipeline import finishing, fitting

    options = {name: getattr(config, name) for name, option in OPTIONS.items() if option.stored}
    folder = CheckpointFolder(path, identity_of(options, config, inputs))
    with folder.claimed():
        result = finishing.finish(fitting.train(config, inputs, folder.checkpoints))
        folder.finished()
    return result


def train_into(
    folder: RunFolder,
    config: TrainConfig,
    inputs: Inputs,
    write_settings: Callable[[Path, TrainConfig], None],
) -> "TrainResult | None":
    """Trains, or goes on from the folder's checkpoints, and writes the result there.

    Returns None if the run had finished already, and on every rank but the first.
    """
    # Each import takes seconds, so it waits until the checks before it have passed.
    with lasting_objects():
        from pgmwn_fast.training.ranks import started_ranks

    with ExitStack() as claim:

        def claim_folder() -> bool:
            claim.enter_context(folder.claimed())
            return not folder.was_finished

        with started_ranks(config.device, config.rank_timeout) as ranks:
            if ranks.any(ranks.from_first(lambda: folder.identity) != folder.identity):
                raise UserError(
                    "the processes were given different options or rows: give each machine the same"
                )
            if not ranks.from_first(claim_folder):
                return None
            with lasting_objects():
                from pgmwn_fast.pipeline import finishing, fitting, writers

            trained = fitting.train(config, inputs, folder.checkpoints, ranks)
        if not ranks.is_first:
            return None
        result = finishing.finish(trained)
        result.metrics.update(method=config.method, synthetic_data=config.data is None)
        with writing_to(folder.path), folder.results() as staging:
            writers.write_result(staging, result)
            # The stored options name the encoder that was chosen, unless it came with the earlier model.
            write_settings(staging / "settings.toml", config if config.init_from else result.config)
    return result
