"""Opens a pretrained encoder by name or from a folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from pgmwn_fast.errors import UserError
from pgmwn_fast.models.bert import FAMILIES, BertEncoder
from pgmwn_fast.models.encoder import Encoder, GeneralEncoder, Pooling
from pgmwn_fast.models.modernbert import ModernBertEncoder

_HUB_SECONDS = 10

logger = logging.getLogger(__name__)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the tables of unused checkpoint weights and the bars for loading and saving."""
    output = transformers.logging
    verbosity, had_bars = output.get_verbosity(), output.is_progress_bar_enabled()
    output.set_verbosity_error()
    output.disable_progress_bar()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if had_bars:
            output.enable_progress_bar()


def wrap_encoder(model: Any, pooling: Pooling) -> Encoder:
    family = model.config.model_type
    if family == "modernbert":
        return ModernBertEncoder(model, pooling)
    can_pack = family in FAMILIES and not getattr(model.config, "is_decoder", False)
    return BertEncoder(model, pooling) if can_pack else GeneralEncoder(model, pooling)


def load_encoder(name: str, pooling: Pooling) -> tuple[Encoder, Any]:
    """Returns the encoder and its tokenizer. A downloaded one opens with no network, and no code from it is run."""
    try:
        model, tokenizer = _open(name, download=False)
    except UserError:
        if Path(name).exists():
            raise
        _require_on_hub(name)
        logger.info("Downloading the encoder %s.", name)
        model, tokenizer = _open(name, download=True)
    return wrap_encoder(model, pooling), tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _require_on_hub(name: str) -> None:
    """Asks the hub once, where transformers would retry each of its files for half a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(name, "config.json"), timeout=_HUB_SECONDS
        )
    except Exception as error:  # which ones depends on the hub's HTTP client
        raise UserError(
            f"cannot load the encoder {name!r}: it is not a folder, and downloading it failed "
            f"({_first_line(error)}). Check the name and the network, or give a folder as --encoder"
        ) from error


def _open(name: str, download: bool) -> tuple[Any, Any]:
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": not download}
    try:
        with quiet_transformers():
            model, report = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
        raise UserError(f"cannot load the encoder {name!r}: {_first_line(error)}") from error
    # transformers fills both gaps silently, with random weights and with an empty vocabulary.
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(f"the encoder {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UserError(f"the encoder {name!r} has no tokenizer files")
    return model, tokenizer
