"""MetaSoul's techniques, each against its formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import Reweighter
from pgmwn_fast.meta import WeightPerturbation
from pgmwn_fast.training.averaging import SwaSchedule
from pgmwn_fast.training.loop import Loop
from pgmwn_fast.training.stage import Stage, Validation
from tests.second_order import flat, relative_error
from tests.tiny import tiny_job, whole_batches
from tests.training.test_loop import train, weights_of


def per_sample_losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@given(st.sampled_from([5e-5, 1e-2, 0.5]), st.sampled_from([1e-2, 0.3]), st.booleans())
def test_awp_steps_by_the_gradient_at_perturbed_weights_with_the_clean_sample_weights(
    gamma, epsilon, is_meta
):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).double()
    twin, before = copy.deepcopy(model), flat(model.parameters())
    batch, meta_batch = [(torch.randn(9, 5).double(), torch.randint(3, (9,))) for _ in range(2)]
    reweighter = Reweighter(model, torch.optim.SGD(model.parameters(), lr=0.1), per_sample_losses)
    result = reweighter.step(
        batch, meta_batch if is_meta else None, perturbation=WeightPerturbation(gamma, epsilon)
    )
    assert result.losses[:, 0].equal(per_sample_losses(twin, batch))

    def gradients():
        return torch.autograd.grad(
            (result.weights * per_sample_losses(twin, batch)).mean(), [*twin.parameters()]
        )

    for weights, gradient in zip(twin.parameters(), gradients(), strict=True):
        move = gamma * gradient / gradient.norm() * weights.norm()
        weights.data += move.clamp(-epsilon * weights.abs(), epsilon * weights.abs())
    assert relative_error(flat(model.parameters()) - before, -0.1 * flat(gradients())) < 1e-10


@pytest.mark.parametrize("precision", [None, torch.bfloat16])
def test_awp_restores_the_weights_bit_for_bit_and_visits_a_row_once(precision, each_device):
    rates = dict.fromkeys(["word_rate", "head_rate"], 0.0)
    job = tiny_job(
        device=each_device, precision=precision, awp=0.1, encoder_rate=1e-30, optimizer="sgd", **rates
    )
    before = weights_of(job)
    train(job, 6)
    assert weights_of(job)[before != 0].equal(before[before != 0])
    assert (job.objective.history.visits == 2).all()


def test_awp_begins_after_a_warm_up():
    plain, perturbed = (tiny_job(awp=gamma) for gamma in (0.0, 0.1))
    loops = [Loop(job, 20, show_progress=False) for job in (plain, perturbed)]
    for is_equal in (True, False):
        for loop in loops:
            loop.run(2)
        assert weights_of(plain).equal(weights_of(perturbed)) == is_equal


def first_losses(job):
    (batch, *_), model = whole_batches(job, job.prepare(0, 1)), job.reweighter.model
    torch.manual_seed(0)
    scores = model(batch.titles, None, job.recipe.dropout_samples).scores
    torch.manual_seed(0)
    return model.head.scale * scores, batch.target, job.objective.training_losses(model, batch)[0][:, 0]


def test_label_smoothing_gives_each_other_label_an_equal_part():
    logits, target, losses = first_losses(tiny_job(dtype=torch.float64, ldam=False, label_smoothing=0.2))
    wanted = torch.full_like(logits, 0.2 / (logits.shape[1] - 1)).scatter(1, target[:, None], 0.8)
    torch.testing.assert_close(losses, F.cross_entropy(logits, wanted, reduction="none"))


def test_multi_sample_dropout_averages_the_losses_of_different_masks():
    logits, target, losses = first_losses(tiny_job(dtype=torch.float64, ldam=False, dropout_samples=3))
    each = torch.stack([F.cross_entropy(part, target, reduction="none") for part in logits.chunk(3)])
    assert (each[0] != each[1]).all()
    torch.testing.assert_close(losses, each.mean(0))


def trajectory(job, steps):
    """The weights before the first step and after each, and the rate of each."""
    loop, weights, rates = Loop(job, steps, show_progress=False), [weights_of(job)], []
    for _ in range(steps):
        loop.run(1)
        weights.append(weights_of(job))
        rates.append(float(job.state.optimizers[0].param_groups[0]["lr"]))
    return weights, rates


def averaged_weights(job):
    current = weights_of(job)
    with job.average.applied():
        averaged = weights_of(job)
    assert weights_of(job).equal(current)
    return averaged


def test_ema_follows_its_formula_in_float32_under_amp():
    job = tiny_job(ema=0.9, precision=torch.bfloat16)
    (expected, *later), _ = trajectory(job, 8)
    start = expected
    for weights in later:
        expected = 0.9 * expected + 0.1 * weights
    assert relative_error(averaged_weights(job) - start, expected - start) < 1e-3
    assert {buffer.dtype for buffer in job.average.buffers()} == {torch.float32}


@pytest.mark.parametrize("rate", ["constant", "cyclical"])
def test_swa_is_the_mean_of_the_weights_as_each_cycle_ends(rate):
    job = tiny_job(swa=rate, dtype=torch.float64, rows=192)  # cycles of 3 steps, from step 8
    weights, rates = trajectory(job, 24)
    assert relative_error(averaged_weights(job), torch.stack(weights[11::3]).mean(0)) < 1e-12
    cycle = [1, 0.55, 0.1] if rate == "cyclical" else [1, 1, 1]
    assert [value / rates[8] for value in rates[8:23]] == pytest.approx(5 * cycle)


@given(st.integers(1, 300), st.integers(1, 40))
def test_swa_counts_each_cycle_alike(steps, cycle):
    schedule, mean = SwaSchedule(steps, cycle, is_cyclical=True), 0.0
    for step in range(steps):
        mean += schedule.share_after(step) * (step - mean)
    ends = range(schedule.start + cycle - 1, steps, cycle) or [steps - 1]
    assert mean == pytest.approx(sum(ends) / len(ends))


@pytest.mark.parametrize("changes", [{}, {"ema": 0.5}])
def test_the_best_epochs_are_averaged_by_their_weights(changes):
    job, seen = tiny_job(dtype=torch.float64, average_best=(3.0, 1.0), **changes), []

    def score():
        seen.append(weights_of(job))
        return {"macro_f1": [0.2, 0.9, 0.1, 0.5][len(seen) - 1]}

    Stage(job, 12, None, Validation(score, chooses_epoch=True, average_best=job.recipe.average_best)).run()
    assert relative_error(weights_of(job), 0.75 * seen[1] + 0.25 * seen[3]) < 1e-12
