"""Writes `report.html`: one page that needs no other file and no network."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from pgmwn_fast.report.findings import Findings, learning_charts

_LONGEST_TEXT = 200


def clipped(text: str) -> str:
    """Shortens a text in the middle, since a category path ends with the part that tells it from its siblings."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\u2026{text[-half:]}"


def write_page(
    path: Path, findings: Findings, metrics: dict[str, Any], review: dict[str, Any] | None = None
) -> None:
    """`review` is the data of the review view."""
    folder = Path(__file__).with_name("templates")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        clipped=clipped,
        number="{:,}".format,
        percent=lambda share, digits=0: "\u2013" if share is None else f"{share:.{digits}%}",
    )
    script = "\n".join((folder / name).read_text(encoding="utf-8") for name in ("search.js", "review.js"))
    page = environment.get_template("report.html").render(
        findings=findings,
        metrics=metrics,
        review=review,
        learning_charts=learning_charts(metrics["epochs"]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path.write_text(page, encoding="utf-8", errors="replace")
