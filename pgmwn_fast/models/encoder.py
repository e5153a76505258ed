"""What every encoder offers, and the wrapper that gives it to any `transformers` model."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.data.packing import Layout, TokenBatch
from pgmwn_fast.meta.tape import twice_differentiable
from pgmwn_fast.meta.tape.rows import PackedRows

Pooling = Literal["mean", "first", "query"]
"""The mean of all tokens, the first token, or the mean of the tokens before a pair's product."""


class Encoder(nn.Module, ABC):
    def __init__(self, config: Any, pooling: Pooling) -> None:
        super().__init__()
        self.width: int = config.hidden_size
        # RoBERTa and MPNet number their positions from 2.
        self.max_tokens: int = getattr(config, "max_position_embeddings", 514) - 2
        self.pooling = pooling
        self.dropout = 0.0

    def forward(self, batch: TokenBatch, mark_table: Tensor | None = None) -> Tensor:
        """[N, D], in float32 or better. `mark_table` [MARKS, D] is added to the word embeddings of pairs."""
        _, positions, owner = batch.grid.flatten(1)
        rows = PackedRows(owner, batch.samples)
        states = self.token_states(batch, rows, mark_table)
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        counted = positions >= 0 if self.pooling == "mean" else positions == 0
        if self.pooling == "query":
            counted = counted | (batch.marks.flatten() % 2 == 0)
        counted = counted.to(states.dtype)
        with torch.autocast(states.device.type, enabled=False):
            return rows.collect(states * counted[:, None]) / rows.collect(counted[:, None])

    @abstractmethod
    def token_states(self, batch: TokenBatch, rows: PackedRows, mark_table: Tensor | None) -> Tensor:
        """[lines * length, D]."""

    @abstractmethod
    def to_transformers(self) -> Any:
        """The `transformers` model, holding the current weights."""

    def layout(self, precision: torch.dtype | None) -> Layout:
        """The one that it runs fastest on."""
        return "padded"

    def accept_all_tokens(self) -> None:
        """Takes back the promise of `train_only_tokens`."""

    @abstractmethod
    def word_table(self) -> Tensor:
        """The parameter that holds the token embeddings."""

    def train_only_tokens(self, token_ids: np.ndarray) -> None:
        """A promise that only these tokens will be seen, which an encoder may use to skip the others' rows."""


def last_states(model: Any, **inputs: Tensor) -> Tensor:
    """[N, length, D] from a `transformers` model."""
    return (model.get_encoder() if model.config.is_encoder_decoder else model)(**inputs).last_hidden_state


class GeneralEncoder(Encoder):
    """Any `AutoModel`. It records nothing on the tape, so its meta step takes the general path."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__(model.config, pooling)
        self.model = model

    def token_states(self, batch: TokenBatch, rows: PackedRows, mark_table: Tensor | None) -> Tensor:
        inputs = {"input_ids": batch.ids, "attention_mask": (batch.grid[2] < batch.samples).long()}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch.marks % 2
        if mark_table is not None:
            words = self.model.get_input_embeddings()(inputs.pop("input_ids"))
            # ALBERT's word embeddings have another width than its layers. A negative pad cuts.
            mark_table = nn.functional.pad(mark_table, (0, words.shape[2] - self.width))
            inputs["inputs_embeds"] = words + nn.functional.embedding(batch.marks, mark_table)
        # The model keeps its configuration's own dropout rates; ours only switches them on.
        self.model.train(self.training and self.dropout > 0)
        with twice_differentiable():
            return last_states(self.model, **inputs).flatten(0, 1)

    def to_transformers(self) -> Any:
        return self.model

    def word_table(self) -> Tensor:
        return self.model.get_input_embeddings().weight
