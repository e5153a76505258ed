"""The bytes that each rank sends in a step, from Linux's counter for the loopback device, and the step's time.

torchrun --nproc-per-node 2 -m benchmarks.rank_traffic
"""

import re
import time
from pathlib import Path

import torch
import transformers

from pgmwn_fast.data.tokens import distinct_ids
from pgmwn_fast.methods.categorize import CategorizeJob
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.loading import wrap_encoder
from pgmwn_fast.training.hardware import mixed_precision
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop
from pgmwn_fast.training.ranks import started_ranks

from .workloads import bert_config, titles

STEPS = 16


def loopback_bytes():
    return int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])


def main():
    _, examples, names = titles()
    with started_ranks("cpu", 300) as ranks:
        for name, meta_every in (("plain", 0), ("meta", 1)):
            torch.manual_seed(0)
            encoder = wrap_encoder(transformers.BertModel(bert_config("MiniLM-L6", 0.0)), "mean")
            encoder.train_only_tokens(distinct_ids([examples.tokens, names]))
            model = Classifier(encoder, CosineHead(len(names), encoder.width))
            model.precision = mixed_precision(model.device)
            recipe, options = Recipe(meta_every=meta_every), StepOptions(batch_size=32 * ranks.count)
            loop = Loop(
                CategorizeJob(model, examples, names, recipe, options, ranks=ranks),
                10**6,
                show_progress=False,
            )
            loop.run(4)
            ranks.any(True)
            before, started = loopback_bytes(), time.perf_counter()
            loop.run(STEPS)
            ranks.any(True)
            sent, seconds = (loopback_bytes() - before) / ranks.count, time.perf_counter() - started
            if ranks.is_first:
                weights = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
                print(
                    f"{name}: {sent / STEPS / 1e6:.1f} MB, {1e3 * seconds / STEPS:.0f} ms; weights {weights:.1f} MB"
                )


if __name__ == "__main__":
    main()
