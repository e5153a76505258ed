"""Every op as a function of its differentiable inputs alone, beside its definition."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from pgmwn_fast import ops

from . import definitions

NAMES = ["ldam", "ldam_rows", "pairwise", "prior", "nearest", "nearest_rows"]


class Case(NamedTuple):
    ours: Callable
    definition: Callable
    inputs: tuple


def make_case(name, device, dtype=torch.float64, rows=6, columns=5, **options):
    """`options` go to our function only."""

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    def pair(ours, definition, arguments, inputs, pick=lambda result: result, **settings):
        return Case(
            lambda *inputs: pick(ours(*arguments(*inputs), **settings, **options)),
            lambda *inputs: pick(definition(*arguments(*inputs), **settings)),
            tuple(tensor.requires_grad_() for tensor in inputs),
        )

    groups = torch.randint(3, (rows,), device=device)
    if name.startswith("ldam"):
        margins = random(columns).abs() / 4
        groups[0] = -100
        return pair(
            *(ops.weighted_ldam_loss, definitions.ldam),
            lambda logits, weight: (logits, groups, margins, weight),
            (random(rows, columns), random(rows)),
            **(
                {"scale": 2.0}
                if name == "ldam"
                else {"scale": 1.5, "label_smoothing": 0.1, "reduction": "none"}
            ),
        )
    if name.startswith("nearest"):
        return pair(
            *(ops.nearest_category_distance, definitions.nearest),
            lambda table: (table, groups if name == "nearest_rows" else None),
            (random(rows, columns),),
            pick=lambda result: result[0],
        )
    keys = random(3, rows)
    if name == "prior":
        return pair(ops.prior_order_loss, definitions.prior, lambda x: (x, keys, groups), (random(3, rows),))
    return pair(ops.pairwise_order_loss, definitions.pairwise, lambda x: (x, keys[0]), (random(rows),))
