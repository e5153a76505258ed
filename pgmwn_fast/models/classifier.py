"""An encoder and a head: titles in, a score per category out."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pgmwn_fast.data.packing import Packer, TokenBatch
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta.tape import twice_differentiable
from pgmwn_fast.meta.tape.rows import RegularRows
from pgmwn_fast.models.encoder import Encoder
from pgmwn_fast.models.heads import Head, Scores
from pgmwn_fast.ops._encoder.dropout import draw_noise, dropped

_INFERENCE_BATCH = {"cpu": 64, "cuda": 512}
_INT8_TOKENS_PER_THREAD = 192  # so that a layer's activations stay in the core's own cache
_SAMPLE_DROPOUT = 0.2


class Classifier(nn.Module):
    records_own_tape = True

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.precision: torch.dtype | None = None
        """The dtype of the encoder's products, if lower than its weights'."""

    @property
    def device(self) -> torch.device:
        return self.head.names.device

    def last_parameters(self) -> list[Tensor]:
        """Lists the parameters of the encoder's last layer and of the head, whose gradients need little of a pass."""
        of_head = [parameter for parameter in self.head.parameters() if parameter is not self.head.mark_table]
        return [*self.encoder.last_layer_parameters(), *of_head]

    def packer(self, *texts: Tokens) -> Packer:
        return Packer.fitting(texts, self.encoder.layout(self.precision))

    def embed(self, batch: TokenBatch) -> Tensor:
        # The head stays in float32: bfloat16 would round a logit of 20 x cosine by up to 0.04.
        with torch.autocast(
            self.device.type, self.precision, self.precision is not None, cache_enabled=False
        ):
            return self.encoder(batch, self.head.mark_table)

    def forward(
        self, titles: TokenBatch, live_names: TokenBatch | None = None, dropout_samples: int = 0
    ) -> Scores:
        """Scores `titles`. With `live_names`, the category names are encoded in this pass, and are trained through.

        With K `dropout_samples`, the head scores K differently thinned copies of the batch, one after another.
        """
        items, names = self.embed(titles), self.head.names
        if dropout_samples:
            items = items.repeat(dropout_samples, 1)
            items = dropped(items, draw_noise(items.shape, _SAMPLE_DROPOUT, items.device))
        if live_names is not None:
            with twice_differentiable():
                names = self.embed(live_names)
        return self.head(items, names, RegularRows(0, titles.samples, interleaved=True))

    def _batches(self, tokens: Tokens) -> Iterator[tuple[slice, TokenBatch]]:
        if self.training:
            self.eval()
        packer, size = self.packer(tokens), _INFERENCE_BATCH[self.device.type]
        if self.encoder.runs_in_int8() and len(tokens):
            size = math.ceil(_INT8_TOKENS_PER_THREAD * torch.get_num_threads() / tokens.lengths.mean())
        for start in range(0, len(tokens), size):
            rows = slice(start, start + size)
            yield rows, packer.pack(tokens.select(rows)).to(self.device)

    @torch.no_grad()
    def embeddings(self, texts: Tokens) -> Tensor:
        return torch.cat([self.embed(batch) for _, batch in self._batches(texts)])

    def encode_names(self, names: Tokens) -> None:
        self.head.names.copy_(self.embeddings(names))

    @torch.no_grad()
    def infer(self, titles: Tokens) -> Iterator[tuple[slice, Scores]]:
        """Yields the scores of `titles`, a batch at a time and in order. Leaves the model in evaluation mode."""
        for rows, batch in self._batches(titles):
            yield rows, self(batch)
