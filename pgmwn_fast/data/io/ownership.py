"""Decides what `--overwrite` may replace: a run's own results, and never an input, a stranger's file or a review."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from pgmwn_fast.errors import UserError

TOKENIZER_FILES = tuple(
    f"encoder/{name}"
    for name in (
        *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
        *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
        *("tokenizer.model", "chat_template.jinja"),
    )
)
MODEL_FILES = (
    *("model.json", "head.safetensors", "ngrams.safetensors", "rows.safetensors"),
    *("encoder/config.json", "encoder/model.safetensors", *TOKENIZER_FILES),
)
RUN_FILES = (
    *MODEL_FILES,
    *("label_audit.csv", "review_queue.csv", "label_groups.csv", "unlabelled.csv"),
    *("metrics.json", "report.html", "settings.toml", "identity.json"),
)
CARDS = ("model.json", "serving.json")
"""The files that describe a saved model and an exported one. Neither opens without its card."""
MOVING = ".unfinished-move"
"""Stands in for the card while results are moved into a folder."""

# Other programs use these names too. Ours have these words.
_MARKS = {
    "model.json": b'"format_version"',
    "serving.json": b'"text_columns"',
    "label_groups.csv": b"suggested_category,telling_word,",
    "metrics.json": b'"train_steps"',
    "report.html": b"<code>metrics.json</code>",
    "settings.toml": b"recipe = ",
    "identity.json": b'"--recipe"',
}


def refuse_inputs(out: Path, inputs: Mapping[str, Iterable[Path]]) -> None:
    """Refuses an `out` that would replace something that the command reads. `inputs` are listed by their flag."""
    written = [path for path in (out, *(out / name for name in RUN_FILES), out / "encoder") if path.exists()]
    for flag, paths in inputs.items():
        for given in filter(Path.exists, paths):
            # A run may be repeated in its folder, from its own settings: it writes them again.
            targets = [path for path in written if path == out or flag != "--settings"]
            if any(target.samefile(path) for path in _parts_read(given) for target in targets):
                raise UserError(
                    f"{given} is read as {flag}, and is never replaced, even with --overwrite: choose another --out"
                )


def _parts_read(path: Path) -> list[Path]:
    """Lists an input and, if it is a folder, the model's files or the shards in it."""
    if not path.is_dir():
        return [path]
    is_model = (path / "model.json").exists()
    parts = (
        [path / name for name in (*MODEL_FILES, "encoder", "categorizer.json")]
        if is_model
        else path.rglob("*")
    )
    return [path, *filter(Path.exists, parts)]


def refuse_losses(folder: Path, names: Collection[str], corrections: Sequence[Path] = ()) -> None:
    """Refuses to write the files `names` into `folder`, if one of them is there and is not an earlier result.

    A review that is also in one of the `corrections` is not lost.
    """
    has_card = (folder / MOVING).exists() or any(_has_mark(folder / card) for card in CARDS if card in names)
    for path in (folder / name for name in names):
        if path.parent != folder and (path.parent.is_symlink() or path.parent.is_file()):
            raise _not_ours(path.parent)
        if not path.exists():
            continue
        if path.suffix == ".csv" and path.name not in _MARKS:
            _refuse_typed_reviews(path, corrections)
        elif not (_has_mark(path) if path.name in _MARKS else has_card and path.is_file()):
            raise _not_ours(path)


def _has_mark(path: Path) -> bool:
    return path.is_file() and _MARKS[path.name] in path.read_bytes()


def _not_ours(path: Path) -> UserError:
    return UserError(
        f"{path} is not as a run left it, and --overwrite replaces only a run's own files: "
        "move it, or choose another --out"
    )


def _refuse_typed_reviews(path: Path, corrections: Sequence[Path]) -> None:
    from pgmwn_fast.data.reviews import read_reviews, typed_reviews  # too slow for --help

    try:
        typed = typed_reviews(path)
    except UserError:
        raise _not_ours(path) from None
    kept = {review.content for other in corrections if typed for review in read_reviews(other)}
    lost = [review for review in typed if review.content not in kept]
    if lost:
        raise UserError(
            f"{path} has {len(lost)} typed reviews that would be lost, such as {lost[0].category!r} for "
            f"{lost[0].title[:80]!r}. Move it out of that folder and give it as --corrections, or choose another --out"
        )
