"""The trainer's step against a literal second-order implementation of Eq. 19-21, in float64 with dropout on."""

import pytest
import torch

from pgmwn_fast.meta.tape import sample_gradients
from pgmwn_fast.meta.tape.rules import LinearRule
from tests.second_order import flat, relative_error, second_order_step
from tests.tiny import tiny_job, whole_batches


class RunningRms:
    """The default recipe's scaling of the meta-gradient, written out."""

    def __init__(self, strength):
        self.strength, self.squares = strength, []

    def __call__(self, pull):
        self.squares.append(pull.square().mean())
        decay = 0.98 ** torch.arange(len(self.squares) - 1, -1, -1, dtype=pull.dtype, device=pull.device)
        return self.strength * pull / (torch.stack(self.squares) @ decay / decay.sum()).sqrt() / len(pull)


def check_steps(recipe, device, meta_term_alone=False, **options):
    ours, theirs = (
        tiny_job(recipe, device=device, dtype=torch.float64, dropout=0.1, meta_every=1, **options)
        for _ in range(2)
    )
    if meta_term_alone:
        for job in (ours, theirs):
            job.reweighter.weight_net.register_forward_hook(
                lambda _, __, output: output._replace(penalty=None)
            )
    twin, strength = theirs.reweighter, theirs.recipe.meta_strength
    normalize = strength and RunningRms(strength)
    layer_rate, word_rate, head_rate = (group["lr"] for group in twin.optimizer.param_groups)

    def rate_of(name):
        is_words = twin.model.get_parameter(name) is twin.model.encoder.word_table()
        return (head_rate if name.startswith("head") else word_rate if is_words else layer_rate).double()

    def remembered_losses(model, batch):
        losses, visit = theirs.objective.training_losses(model, batch)
        return losses, theirs.objective.remember(visit)

    steps = ours.steps_per_epoch + 2  # into the second epoch, where soft labels begin
    for step in range(steps):
        before = flat(ours.reweighter.model.parameters())
        inputs = ours.prepare(step, steps).to(torch.device(device))
        torch.manual_seed(step)
        ours.step(inputs)
        inputs = theirs.prepare(step, steps).to(torch.device(device))
        torch.manual_seed(step)
        second_order_step(
            twin.model,
            twin.optimizer,
            remembered_losses,
            twin.weight_net,
            twin.weight_optimizer,
            *whole_batches(theirs, inputs),
            meta_loss_fn=theirs.objective.meta_losses,
            normalize=normalize,
            rate_of=rate_of,
        )
        both = ours.reweighter, twin
        assert relative_error(*(flat(p.grad for p in r.weight_net.parameters()) for r in both)) < 1e-9
        assert relative_error(*(flat(r.weight_net.parameters()) for r in both)) < 1e-9
        assert (
            relative_error(*(flat(g["params"][0].grad for g in r.optimizer.param_groups) for r in both))
            < 1e-9
        )
        assert relative_error(*(flat(r.model.parameters()) - before for r in both)) < 1e-9


@pytest.mark.parametrize("method", ["pgmwn-ldam", "pgmwn-ce", "pgmwn-ldam:multi-dropout:label-smoothing"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_step_equals_second_order_autograd(recipe, method, each_device):
    check_steps(recipe, each_device, method=method)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_meta_term_alone_where_the_priors_cannot_hide_it(recipe, each_device):
    check_steps(
        recipe,
        each_device,
        meta_term_alone=True,
        encoder_rate=1e-2,
        word_rate=1e-2,
        head_rate=1e-2,
        meta_strength=None,
    )


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("family", ["roberta", "distilbert", "mpnet", "modernbert", "deberta-v2", "albert"])
def test_other_encoders_have_the_same_mathematics(family, recipe):
    check_steps(recipe, "cpu", family=family, meta_term_alone=True, encoder_rate=1e-3, head_rate=1e-2)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "deberta-v2"])
def test_pairs_have_the_same_mathematics(family):
    check_steps("default", "cpu", family=family, task="relevance", meta_term_alone=True, encoder_rate=1e-3)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_meta_gradient_left_in_factors_has_the_same_mathematics(recipe, monkeypatch):
    monkeypatch.setattr(sample_gradients, "_WORTH_FACTORING", 0)
    monkeypatch.setattr(LinearRule, "saving_by_factors", lambda _: 1)
    check_steps(recipe, "cpu", meta_term_alone=True, encoder_rate=1e-3, meta_strength=None)


def test_items_of_a_packed_encoder_need_no_second_order_autograd(monkeypatch):
    differentiated_twice, grad = [], torch.autograd.grad

    def spy(outputs, inputs, *arguments, **options):
        if options.get("create_graph"):
            differentiated_twice.extend(inputs)
        return grad(outputs, inputs, *arguments, **options)

    monkeypatch.setattr(torch.autograd, "grad", spy)
    job = tiny_job()
    job.step(job.prepare(0, 1))
    assert set(differentiated_twice) == {job.reweighter.model.head.offsets}
