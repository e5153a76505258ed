"""Exchanges a step's tensors between the ranks of torch.distributed's default group."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_ELEMENTS = 2**21
_LARGEST_GAP = 64  # elements of padding between the tensors of a flat buffer

Done = Callable[[Tensor], None]
"""Says that this rank's gradient of a parameter is final."""


def merge_across_ranks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Combines tensors whose every entry is zero on all ranks but one.

    Adding their bytes is then exact, and takes one message for all dtypes.
    """
    message = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
    dist.all_reduce(message)
    pieces = message.split([tensor.nbytes for tensor in tensors])
    return [
        piece.clone().view(tensor.dtype).view_as(tensor)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]


def _buckets(gradients: Mapping[Tensor, Tensor]) -> list[tuple[Tensor, set[Tensor]]]:
    """Cuts the flat buffers into buckets with their parameters, in about the order that a backward pass ends them."""
    buckets: list[tuple[Tensor, set[Tensor]]] = []
    for parameter, gradient in gradients.items():
        stretch, members = buckets[-1] if buckets else (gradient, set())
        start = gradient.storage_offset() - stretch.storage_offset()
        if (
            stretch.untyped_storage().data_ptr() == gradient.untyped_storage().data_ptr()
            and 0 <= start - stretch.numel() < _LARGEST_GAP
            and stretch.numel() < _BUCKET_ELEMENTS
        ):
            buckets[-1] = stretch.as_strided((int(start) + gradient.numel(),), (1,)), members | {parameter}
        else:
            buckets.append((gradient.view(-1), {parameter}))
    buckets.reverse()
    # Small ones go last: waiting for them gains nothing, and a pair's head is not final before the embeddings are.
    return sorted(buckets, key=lambda bucket: len(bucket[0]) < _BUCKET_ELEMENTS // 8)


@contextmanager
def all_reducing(gradients: Mapping[Tensor, Tensor]) -> Iterator[Done]:
    """Sums `gradients` over the ranks, in place. A bucket travels as soon as it is done, while the block computes.

    All ranks send the buckets in one order, however their passes run.
    """
    waiting, sent = _buckets(gradients), []
    finished: set[Tensor] = set()

    def done(parameter: Tensor) -> None:
        finished.add(parameter)
        while waiting and waiting[0][1] <= finished:
            sent.append(dist.all_reduce(waiting.pop(0)[0], async_op=True))

    yield done
    for parameter in gradients:
        done(parameter)
    for message in sent:
        message.wait()
