"""`Reweighter` under accelerate, with gradient accumulation.

pip install accelerate
python examples/reweighted_accelerate.py
"""

from accelerate import Accelerator
from noisy_images import BATCH, STEPS, Task, compare, loss_fn

from pgmwn_fast import Reweighter

MICRO_BATCHES = 2


def train(reweight):
    task, accelerator = Task(), Accelerator(gradient_accumulation_steps=MICRO_BATCHES, cpu=True)
    model, optimizer = accelerator.prepare(task.model, task.optimizer)
    reweighter = Reweighter(model, optimizer, loss_fn) if reweight else None
    for _ in range(STEPS * MICRO_BATCHES):
        batch = task.draw(BATCH // MICRO_BATCHES)
        with accelerator.accumulate(model):
            if reweighter:  # in place of the backward pass and the optimizer's step
                reweighter.step(batch, task.trusted)
            else:
                accelerator.backward(loss_fn(model, batch).mean())
                optimizer.step()
            optimizer.zero_grad()
    return task.accuracy()


if __name__ == "__main__":
    compare(train)
