"""Fast meta-reweighted training for long-tailed data with wrong labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgmwn_fast.estimator.categorizer import Categorizer
    from pgmwn_fast.meta import Reweighter

__all__ = ["Categorizer", "Reweighter"]

# Loaded on first use, so that `--help` does not wait for torch.
_MODULE_OF = {"Categorizer": "pgmwn_fast.estimator.categorizer", "Reweighter": "pgmwn_fast.meta"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
