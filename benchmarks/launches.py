"""Counts the kernel launches of one default step on the CUDA path, for all-MiniLM-L6-v2 in bfloat16 with graphs off.

python -m benchmarks.launches [--profile] [--by-kernel]

It needs no GPU. It runs the trainer's real step on CPU tensors, and counts each Triton and CUDA kernel and each
torch operator that would launch one. A step that reads a value back from the device is an error.
"""

import argparse
import json
import math
import sys
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models import packed
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.ops import dispatch, extension
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop

from .cuda_path import cuda_path_on_cpu
from .workloads import bert_config, generated_titles, our_job

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL = {"_unsafe_view", "lift_fresh", "promote_types", "result_type"}
READ_BACK = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}
# What one launch of torch's multi-tensor kernels takes at most, on two lists.
FOREACH_TENSORS, FOREACH_ELEMENTS = 64, 320 * 65_536
PLAIN_STEP, META_STEP = Recipe().meta_every - 1, Recipe().meta_every


class OperatorCounter(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if name in READ_BACK:
            raise RuntimeError(f"the step waits for the device, in {name}")
        if name in ALLOCATIONS:  # the kernels that would fill it do not run, and an index must stay in range
            result.untyped_storage().fill_(0)
        elif name.startswith("_foreach"):
            elements = sum(tensor.numel() for tensor in args[0])
            self.launches[name] += math.ceil(max(len(args[0]) / FOREACH_TENSORS, elements / FOREACH_ELEMENTS))
        elif func.namespace == "aten" and not (
            func.is_view or name in NO_KERNEL or torch.Tag.inplace_view in func.tags
        ):
            self.launches[name] += 1
        return result


@contextmanager
def counting():
    """Yields a counter of launches by name. No kernel of ours runs, so the step's numbers mean nothing."""
    launches = Counter()

    def counted(name):
        return lambda *_: launches.update([name])

    def read_back(*_, **__):
        raise RuntimeError("the step copies a tensor to the host")

    with (
        patch.object(triton.JITFunction, "run", lambda kernel, *_, **__: launches.update([kernel.__name__])),
        patch.multiple(extension.cpu, **{name: counted(name) for name in ("ldam_forward", "ldam_backward")}),
        patch.multiple(torch.Tensor, tolist=read_back, numpy=read_back),
        patch.object(dispatch, "is_traced", lambda: False),
        OperatorCounter(launches),
    ):
        yield launches


def default_loop(device):
    _, examples, names = generated_titles()
    bert = transformers.BertModel(bert_config("MiniLM-L6", dropout=0.0))
    job = our_job(bert, examples, names, Recipe(), StepOptions(32, cuda_graphs=False), device, torch.bfloat16)
    return job, Loop(job, 1000, show_progress=False)


def traced_launches():
    """Returns the launches by name of a plain and of a meta step."""
    found = {}
    with cuda_path_on_cpu(), patch.object(packed, "verify_layers_once"):
        with patch.object(Classifier, "encode_names"):  # it would launch kernels
            job, loop = default_loop(torch.device("cpu"))
        with job.state.training():
            job.meta_rows(0)  # reads the rows' margins, once an epoch
            for name, step in (("first", 1), ("plain", PLAIN_STEP), ("meta", META_STEP)):
                job.state.step, inputs = step, job.prepare(step, loop.steps)
                with counting() as found[name]:
                    loop.take_step()
                found[name]["copy from the host"] = len(inputs.tensors)
    del found["first"]  # it makes the optimizers' state
    return found


def profiled_launches():
    """Returns the same as a GPU's profiler sees it, with copies and cuBLAS's own helper kernels."""
    (job, loop), found = default_loop(torch.device("cuda")), {}
    loop.run(META_STEP + PLAIN_STEP)
    with job.state.training():
        for name in ("plain", "meta"):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                torch.cuda.set_sync_debug_mode("error")
                loop.take_step()
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
            on_gpu = [
                event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
            ]
            found[name] = Counter(event.name[:100] for event in on_gpu if not event.is_user_annotation)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="run on the GPU, and count with its profiler")
    parser.add_argument("--by-kernel", action="store_true", help="also list each kernel, on standard error")
    arguments = parser.parse_args()
    found = profiled_launches() if arguments.profile else traced_launches()
    if arguments.by_kernel:
        print(
            json.dumps({step: dict(counts.most_common()) for step, counts in found.items()}, indent=1),
            file=sys.stderr,
        )
    print(json.dumps({step: counts.total() for step, counts in found.items()}))


if __name__ == "__main__":
    main()
