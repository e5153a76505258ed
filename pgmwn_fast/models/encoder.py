"""Defines what every encoder offers, and wraps any `transformers` model to offer it."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.data.packing import Layout, TokenBatch
from pgmwn_fast.errors import UserError
from pgmwn_fast.meta.tape import twice_differentiable
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.ops._encoder.sums import mean_pool
from pgmwn_fast.ops.dispatch import LAYERS, has_triton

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
        self.int8 = False
        """Whether the layers' products are to run in int8, if this encoder and the processor have a kernel for it."""

    def forward(self, batch: TokenBatch, mark_table: Tensor | None = None) -> Tensor:
        """Returns [N, D], in float32 or better. `mark_table` [MARKS, D] is added to the word embeddings of pairs."""
        _, positions, owner = batch.grid.flatten(1)
        rows = PackedRows(owner, batch.samples)
        states = self.token_states(batch, rows, mark_table)
        if self.pooling != "mean":
            is_pooled = positions == 0
            if self.pooling == "query":
                is_pooled |= batch.marks.flatten() % 2 == 0
            owner = owner.where(is_pooled, batch.samples)
        with torch.autocast(states.device.type, enabled=False):
            return mean_pool(states, owner, batch.samples, has_triton(LAYERS, states))

    def check_pooling(self) -> None:
        """Refuses to train where the pooled tokens cannot see the product."""

    @abstractmethod
    def token_states(self, batch: TokenBatch, rows: PackedRows, mark_table: Tensor | None) -> Tensor:
        """Returns the last layer's states, [bins * length, D]."""

    @abstractmethod
    def to_transformers(self) -> Any:
        """Returns the `transformers` model, holding the current weights."""

    def layout(self, precision: torch.dtype | None) -> Layout:
        """Returns the layout that it runs fastest on."""
        return "padded"

    def has_int8_gradients(self) -> bool:
        """Tells whether the products that make the weights' gradients are in int8."""
        return False

    def runs_in_int8(self) -> bool:
        """Tells whether those of the forward and backward passes are too."""
        return self.has_int8_gradients()

    def last_layer_parameters(self) -> list[Tensor]:
        """Returns none if the encoder's layers are not known."""
        return []

    def accept_all_tokens(self) -> None:
        """Takes back the promise of `train_only_tokens`."""

    @abstractmethod
    def word_table(self) -> Tensor:
        """Returns the parameter that holds the token embeddings."""

    def train_only_tokens(self, token_ids: np.ndarray) -> None:
        """Promises that only these tokens will be seen, which an encoder may use to skip the others' rows."""


def last_states(model: Any, **inputs: Tensor) -> Tensor:
    """Returns the states [N, length, D] of a `transformers` model."""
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

    @torch.no_grad()
    def check_pooling(self) -> None:
        if self.pooling == "mean":
            return
        # No setting marks every causal model, so try whether the first token notices the last.
        ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=self.word_table().device)
        first, other = last_states(self.model.eval(), input_ids=ids, attention_mask=torch.ones_like(ids))[
            :, 0
        ]
        if (first - other).norm() <= 1e-6 * first.norm():
            raise UserError(
                "this encoder reads from left to right, so the tokens that --recipe paper and --task relevance "
                "pool never see the product: choose an --encoder that reads both ways, such as a BERT"
            )

    def to_transformers(self) -> Any:
        return self.model

    def word_table(self) -> Tensor:
        return self.model.get_input_embeddings().weight
