"""Every command on a device other than the host: a simulated one, and a GPU where there is one."""

import signal
import sys

import pytest
import torch

from pgmwn_fast import add_categories, evaluate, export, predict, train
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.pipeline import fitting, predicting  # noqa: F401  (imported before `choose_device` is replaced)
from pgmwn_fast.training.stage import Stage
from tests.runs import metrics_of, read_csv, run, write_csv
from tests.second_device import DEVICE, MixedDevicesError, SecondDevice


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def second_device(request, monkeypatch):
    if request.param == "cuda":
        yield
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("pgmwn_fast.") and hasattr(module, "choose_device"):
            monkeypatch.setattr(module, "choose_device", lambda name: torch.device(name or DEVICE))
    with SecondDevice() as simulation:
        yield
    assert simulation.operations > 1000


@pytest.fixture
def items(tmp_path):
    demo = demo_catalogue(120)
    return write_csv(
        tmp_path / "items.csv", [("title", "category"), *zip(demo.titles, demo.labels, strict=True)]
    )


@pytest.mark.parametrize(
    "mix", [torch.add, lambda there, here: here[there.long()], lambda there, _: (there + 1).numpy()]
)
def test_the_simulation_refuses_what_a_gpu_refuses(mix):
    with SecondDevice():
        here = torch.zeros(2)
        there = here.to(DEVICE)
        mix(there.cpu(), here)
        with pytest.raises(MixedDevicesError):
            mix(there, here)


def test_a_model_is_trained_resumed_extended_used_and_exported(
    second_device, items, encoder, tmp_path, monkeypatch
):
    first, extended, continued = (tmp_path / name for name in ("first", "extended", "continued"))
    options = "--data", items, "--encoder", encoder, "--out", first, "--epochs", 2, "--average-best", 1, 1
    end_epoch = Stage._end_epoch

    def interrupted(*arguments):
        end_epoch(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Stage, "_end_epoch", interrupted)
        assert run(train, *options) == 130
    assert run(train, *options, "--resume") == 0
    assert run(add_categories, "--model", first, "--name", "Air Fryers", "--out", extended) == 0
    assert run(train, "--data", items, "--init-from", extended, "--max-steps", 2, "--out", continued) == 0
    assert (
        run(predict, "--model", continued, "--data", items, "--top-k", 2, "--out", tmp_path / "out.csv") == 0
    )
    assert len(read_csv(tmp_path / "out.csv")) == 120
    assert run(evaluate, "--model", continued, "--data", items) == 0
    assert run(export, "--model", continued, "--out", tmp_path / "onnx") == 0


@pytest.mark.parametrize(
    "options",
    [
        "--recipe paper",
        "--method crt",
        "--method dp",
        "--awp --ema 0.9 --dropout-samples 2 --micro-batch-size 16",
    ],
)
def test_other_recipes_train(options, second_device, items, encoder, tmp_path):
    out = tmp_path / "model"
    assert (
        run(train, "--data", items, "--encoder", encoder, "--max-steps", 2, "--out", out, *options.split())
        == 0
    )
    assert metrics_of(out)["epochs"]
