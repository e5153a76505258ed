"""Holds what all packed encoders share. They run on sequences with no padding, and record their own tape."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.data.packing import Layout, TokenBatch
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.models.encoder import Encoder, Pooling
from pgmwn_fast.models.packed_pass import PackedPass, forget_prepared
from pgmwn_fast.ops._encoder.attention import has_attention_kernel
from pgmwn_fast.ops._encoder.int8 import Int8Products, has_int8
from pgmwn_fast.ops.dispatch import LAYERS, has_triton
from pgmwn_fast.ops.verify import verify_layers_once


class PackedEncoder(Encoder):
    token_ids: Tensor | None
    """The token of each row of `words`, once the table is cut down."""
    distance_bias: Tensor | None
    """What attention adds to its scores, in the layers that have such a term. See `PackedAttention`."""
    layers: nn.ModuleList

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__(model.config, pooling)
        self._source = (model,)  # in a tuple, so that its unused parts do not become our parameters
        self.words = model.get_input_embeddings().weight
        self.register_buffer("token_ids", None)
        self.register_buffer("distance_bias", None, persistent=False)

    @abstractmethod
    def run_layers(
        self, run: PackedPass, lookups: dict[Tensor, Tensor], positions: Tensor, marks: Tensor
    ) -> Tensor:
        """Returns the last states [T, D]. `lookups` has each table's indices [T] for the sum that embeds the words."""

    def layout(self, precision: torch.dtype | None) -> Layout:
        like_states = self.words.new_empty(0, dtype=precision)
        if has_triton(LAYERS, like_states):
            verify_layers_once(like_states.device, like_states.dtype)
        return "varlen" if has_attention_kernel(like_states, self.distance_bias) else "binned"

    def has_int8_gradients(self) -> bool:
        return self.int8 and has_int8(self.words)

    def last_layer_parameters(self) -> list[Tensor]:
        return list(self.layers[-1].parameters())

    def word_table(self) -> Tensor:
        return self.words

    def train_only_tokens(self, token_ids: np.ndarray) -> None:
        # A catalogue uses a small part of the vocabulary, which can be most of a model's weights.
        table = self.to_transformers().get_input_embeddings().weight.detach()
        self.token_ids = torch.from_numpy(np.union1d(token_ids, [0])).long().to(self.words.device)
        self.words = nn.Parameter(table[self.token_ids.to(table.device)].to(self.words))

    def accept_all_tokens(self) -> None:
        self.words = self.to_transformers().get_input_embeddings().weight
        self.token_ids = None

    def token_states(self, batch: TokenBatch, rows: PackedRows, mark_table: Tensor | None) -> Tensor:
        ids, marks, positions = batch.ids.flatten(), batch.marks.flatten(), batch.grid[1].flatten()
        lookups = {self.words: ids if self.token_ids is None else torch.searchsorted(self.token_ids, ids)}
        if mark_table is not None:
            lookups[mark_table] = marks
        device_type, dtype = ids.device.type, self.words.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, enabled=False):
            dropout = self.dropout if self.training else 0.0
            int8 = Int8Products(self.runs_in_int8(), self.has_int8_gradients())
            run = PackedPass(batch, rows, dtype, dropout, self.training, int8)
            return self.run_layers(run, lookups, positions, marks)

    def train(self, mode: bool = True) -> Self:
        if mode:
            forget_prepared(self)
        return super().train(mode)

    @torch.no_grad()
    def to_transformers(self) -> Any:
        (model,) = self._source
        if self.token_ids is not None:
            table = model.get_input_embeddings().weight
            table[self.token_ids.to(table.device)] = self.words.to(table)
        return model
