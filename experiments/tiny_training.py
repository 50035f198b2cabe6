"""The model of train_tiny.py and its updates, in one process or data-parallel under torchrun."""

import argparse
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import curv
from curv_experiments.digits import Split

MOMENTUM = 0.9
# Random guessing gives a loss of 2.3. A diverged run can stay at a high but finite loss, once its ReLUs are dead.
DIVERGED_LOSS = 1000
# Newton's H is Kronecker-factored, from this many examples, and recomputed after this many updates.
NEWTON_EXAMPLES, NEWTON_REFRESH = 512, 10
# The largest dᵀ(H + lmb·I)d of a Newton step d, which momentum can make 100 times larger. At 1e-3 training fails.
TRUST_REGION = 2e-5


class Diverged(curv.CurvError):
    def __init__(self, examples: int, sign: str) -> None:
        super().__init__(f"training diverged after {examples} examples ({sign}); lower --lr, or for Newton raise --lmb")


def build_model(width: int, nonlinear: bool) -> nn.Sequential:
    """An MLP whose Linear layers are called 0 to 3."""
    model = nn.Sequential()
    model.add_module("flatten", nn.Flatten())
    for index, (fan_in, fan_out) in enumerate(itertools.pairwise([width**2, 60, 60, 60, 10])):
        if index and nonlinear:
            model.add_module(f"relu{index}", nn.ReLU())
        model.add_module(str(index), nn.Linear(fan_in, fan_out))
    return model


class Training:
    """SGD with momentum. Ranks split each batch, so their number changes the run by rounding only."""

    def __init__(self, flags: argparse.Namespace, data: Split) -> None:
        self.flags = flags
        self.data = data
        self.examples = 0
        self.batch_size = min(flags.train_batch_size, len(data.labels))
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.batch_size % self.ranks:
            raise curv.CurvError(f"{self.ranks} ranks cannot share a --train_batch_size of {self.batch_size}")
        torch.manual_seed(flags.seed)
        self.model = build_model(flags.data_width, flags.nonlin).to(flags.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=flags.lr, momentum=MOMENTUM)
        self.generator = torch.Generator().manual_seed(flags.seed)
        self.batches = self._shuffled_batches()
        self.forward: nn.Module = self.model
        self.noise_scale = None
        if self.ranks > 1:
            self.forward = DistributedDataParallel(self.model)
            self.hook = curv.DDPGradientStatsHook(self.forward)
            self.noise_scale = curv.GradientNoiseScale(beta=0.99)

    def update(self) -> float:
        """Take one step, and return the loss on this rank's share of the batch."""
        batch = next(self.batches)
        share = batch[self.rank :: self.ranks]
        loss = F.cross_entropy(self.forward(self.data.images[share]), self.data.labels[share])
        loss.backward()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        # The gradient is the same on all ranks, so all stop together; their losses differ.
        if not nn.utils.get_total_norm(gradients).isfinite():
            raise Diverged(self.examples, "the gradient is not finite")
        if self.noise_scale is not None:
            self.noise_scale.update(*self.hook.get_stats(), len(share), len(batch))
        if self.flags.method == "newton":
            self._precondition(gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.mul_(1 - self.flags.weight_decay)
        self.examples += len(batch)
        return loss.item()

    @torch.no_grad()
    def validate(self, held_out: Split) -> dict[str, float]:
        logits = self.model(held_out.images)
        loss = F.cross_entropy(logits, held_out.labels).item()
        if not loss < DIVERGED_LOSS:
            raise Diverged(self.examples, f"the validation loss is {loss:.3g}")
        return {
            "val_loss": loss,
            "val_accuracy": (logits.argmax(1) == held_out.labels).double().mean().item(),
        }

    def _precondition(self, gradients: list[Tensor]) -> None:
        """Replace g by (H + lmb·I)⁻¹g, shortened to the trust region."""
        if self.examples % (NEWTON_REFRESH * self.batch_size) == 0:
            chosen = torch.randperm(len(self.data.labels), generator=self.generator)[:NEWTON_EXAMPLES]
            sample = self.data.images[chosen], self.data.labels[chosen]
            self.curvature = curv.curvature(self.model, sample, F.cross_entropy, kind="kron", distributed=False)
        flat = torch.cat([g.flatten() for g in gradients])
        step = self.curvature.solve(flat, self.flags.lmb)
        step *= ((TRUST_REGION / step.dot(flat)).sqrt() / self.flags.lr).clamp(max=1)
        for gradient, part in zip(gradients, step.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

    def _shuffled_batches(self) -> Iterator[Tensor]:
        while True:
            order = torch.randperm(len(self.data.labels), generator=self.generator)
            yield from order.unfold(0, self.batch_size, self.batch_size)  # whole batches only
