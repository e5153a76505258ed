"""Opens a pretrained encoder by name or from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from pgmwn_fast.errors import UserError
from pgmwn_fast.models.encoder import Encoder, GeneralEncoder, Pooling
from pgmwn_fast.models.packed import PackedEncoder, can_pack


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the tables of unused checkpoint weights and the bars for loading and saving."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def wrap_encoder(model: Any, pooling: Pooling) -> Encoder:
    return PackedEncoder(model, pooling) if can_pack(model.config) else GeneralEncoder(model, pooling)


def load_encoder(name: str, pooling: Pooling) -> tuple[Encoder, Any]:
    """The encoder and its tokenizer. No code from the model's folder is run."""
    try:
        with quiet_transformers():
            model, report = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot load the encoder {name!r}: {reason}") from error
    # transformers fills both gaps silently, with random weights and with an empty vocabulary.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise UserError(f"the encoder {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UserError(f"the encoder {name!r} has no tokenizer files")
    return wrap_encoder(model, pooling), tokenizer
