import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_higher_loop_keeps_its_trajectory():
    pytest.importorskip("higher")
    example = runpy.run_path(str(EXAMPLES / "higher_loop.py"))
    plain = example["train"](example["plain_loss"], example["plain_order_loss"])
    fused = example["train"](example["fused_loss"], example["pairwise_order_loss"])
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-9)
    assert (fused[-1] - fused[0]).abs().max() > 0.1


def test_a_transformers_trainer_learns_the_rare_classes_too(tmp_path):
    pytest.importorskip("accelerate")
    recalls = runpy.run_path(str(EXAMPLES / "transformers_trainer.py"))["train"](tmp_path)
    assert recalls.min() > 0.8
