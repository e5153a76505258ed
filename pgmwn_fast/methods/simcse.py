"""Stage 1 of PGMWN: unsupervised SimCSE (Eq. 1) on titles and category names."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta.parts import ForwardBackward
from pgmwn_fast.meta.weight_nets import xavier_linear
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.training.job import Job, StepInputs, StepOptions
from pgmwn_fast.training.optimizers import flat_optimizer, rate_share, set_rate
from pgmwn_fast.training.ranks import ALONE, Ranks
from pgmwn_fast.training.state import TrainingState

# As in SimCSE (Gao et al. 2021).
_TEMPERATURE = 0.05
_DROPOUT = 0.1
_RATE = 3e-5


def simcse_loss(anchors: Tensor, positives: Tensor) -> Tensor:
    """Row i of `positives` is the other view of row i of `anchors`. The denominator holds every positive."""
    logits = F.normalize(anchors) @ F.normalize(positives).T / _TEMPERATURE
    return F.cross_entropy(logits, torch.arange(len(anchors), device=anchors.device))


class SimCSEJob(Job):
    name = "SimCSE"

    def __init__(self, model: Classifier, texts: Tokens, options: StepOptions, ranks: Ranks = ALONE) -> None:
        model.encoder.check_pooling()
        packer = model.packer(texts)
        super().__init__(len(texts), options, model.device, packer, ranks)
        self._model, self._texts = model, texts
        model.encoder.dropout = _DROPOUT
        self._projection = xavier_linear(model.encoder.width, model.encoder.width).to(model.head.names)
        trained = [*model.encoder.parameters(), *self._projection.parameters()]
        self._optimizer = flat_optimizer("adamw", [(trained, _RATE)], model.precision)
        self._gradients: dict[Tensor, Tensor] = {p: p.grad for p in trained if p.grad is not None}
        scaler = torch.amp.GradScaler(model.device.type, enabled=model.precision == torch.float16)
        self.state = TrainingState([model, self._projection], [self._optimizer], scaler)

    def prepare(self, step: int, steps: int) -> StepInputs:
        set_rate(self._optimizer, rate_share(step, steps, warmup_share=0.0))
        rows = self.batch_rows(step)
        return StepInputs(self.pack(*(self._texts.select(np.tile(rows[part], 2)) for part in self.parts)))

    def _views(self, texts: TokenBatch) -> tuple[Tensor, None]:
        """Returns [n, 2 * D]: a text's two views side by side."""
        return torch.cat(self._projection(self._model.embed(texts)).tanh().chunk(2), dim=1), None

    def step(self, inputs: StepInputs) -> Tensor:
        """The loss is taken on the views of the whole batch, so the negatives span all ranks and micro-batches."""
        sizes = (2 * (part.stop - part.start) for part in self.parts)
        passes = ForwardBackward(
            self.split(map(self.token_batch, inputs.tensors, sizes)), self.device, self._views
        )
        views = passes.run()[0].requires_grad_()
        loss = simcse_loss(*views.chunk(2, dim=1))
        (slopes,) = torch.autograd.grad(self.state.scaler.scale(loss), views)
        passes.backward(slopes, self._gradients)
        self.state.scaler.step(self._optimizer)
        self.state.scaler.update()
        return loss.detach()
