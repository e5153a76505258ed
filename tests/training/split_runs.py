"""Short float64 runs with no dropout. Under torchrun, each rank saves what it ends with into the folder given."""

import sys
from functools import partial
from pathlib import Path

import torch

from pgmwn_fast.meta import exchange
from pgmwn_fast.meta.tape import sample_gradients
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop
from pgmwn_fast.training.ranks import ALONE, started_ranks
from tests.tiny import demo_examples, tiny_job

CASES = {
    "default": {},
    "exact meta steps": {"exact_meta": True},
    "relevance": {"task": "relevance", "encoder_rate": 1e-3},
    "paper": {"recipe": "paper", "encoder_rate": 1e-2, "head_rate": 1e-2, "weight_net_rate": 1e-2},
    "general encoder": {"family": "deberta-v2"},
    "techniques": {"awp": 1e-2, "ema": 0.9, "label_smoothing": 0.1},
    "superloss": {"method": "superloss"},
    "data parameters": {"method": "dp"},
    "simcse": {},
    "two rows": {"batch_size": 2, "rows": 8},
}


def state_after(case, ranks=ALONE, micro_batch_size=None):
    """Batches of 7 from 20 rows: the ranks' shares differ, the last batch wraps, and soft labels begin."""
    options = {"rows": 20, "batch_size": 7, "dtype": torch.float64, "dropout": 0.0} | CASES[case]
    options |= {} if "method" in options else {"meta_every": 2}
    job = tiny_job(**options, ranks=ranks, micro_batch_size=micro_batch_size)
    if case == "simcse":
        options = StepOptions(batch_size=7, micro_batch_size=micro_batch_size)
        job = SimCSEJob(model := job.reweighter.model, demo_examples(20)[0].tokens, options, ranks)
        model.encoder.dropout = 0.0
    loss = Loop(job, 7, show_progress=False).run(7)
    return loss, [tensor.double() for module in job.state.module_states() for tensor in module.values()]


def assert_same_state(found, expected):
    assert abs(found[0] - expected[0]) < 1e-6  # the loop sums it in float32
    torch.testing.assert_close(found[1], expected[1], rtol=1e-9, atol=1e-9)


def messages_sent_during_the_products(ranks):
    """For each of a step's large products, how many stretches of the gradient were on their way before it."""
    job, sent, counts = tiny_job(ranks=ranks, exact_meta=True), [], []
    all_reduce, write = torch.distributed.all_reduce, sample_gradients.LinearRule.set_gradient

    def counted(tensor, **options):
        sent.extend([tensor] * options.get("async_op", False))
        return all_reduce(tensor, **options)

    torch.distributed.all_reduce = counted
    sample_gradients.LinearRule.set_gradient = lambda *arguments: (
        counts.append(len(sent)),
        write(*arguments),
    )
    job.step(job.prepare(0, 1))
    return counts


if __name__ == "__main__":
    exchange._BUCKET_ELEMENTS = 4096
    with started_ranks("cpu", 60) as ranks:
        run = partial(state_after, ranks=ranks)
        found = {
            (case, size): run(case, micro_batch_size=size) for case in sys.argv[2:] for size in (None, 2)
        }
        found["messages"] = messages_sent_during_the_products(ranks)
        torch.save(found, Path(sys.argv[1], f"{ranks.index}.pt"))
