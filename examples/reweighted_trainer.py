"""`Reweighter` in a `transformers.Trainer`.

pip install accelerate
python examples/reweighted_trainer.py
"""

import tempfile

from noisy_images import BATCH, STEPS, Task, compare, loss_fn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainingArguments

from pgmwn_fast import Reweighter


class PlainTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        return loss_fn(model, inputs).mean()


class ReweightedTrainer(Trainer):
    def __init__(self, *arguments, trusted, **options):
        super().__init__(*arguments, **options)
        self.reweighter, self.trusted = Reweighter(self.model, self.optimizer, loss_fn), trusted

    def training_step(self, model, inputs, num_items_in_batch=None):
        # This updates the model. The Trainer's own step then changes nothing, and its scheduler runs as usual.
        model.train()
        return self.reweighter.step(*map(self._prepare_inputs, (inputs, self.trusted))).losses.mean()


def train(reweight):
    task = Task()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            lr_scheduler_type="constant",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        options = {"train_dataset": StackDataset(**task.noisy), "optimizers": (task.optimizer, None)}
        if reweight:
            ReweightedTrainer(task.model, arguments, trusted=task.trusted, **options).train()
        else:
            PlainTrainer(task.model, arguments, **options).train()
    return task.accuracy()


if __name__ == "__main__":
    compare(train)
