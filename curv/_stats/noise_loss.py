"""N, the part of the loss that is due to gradient noise, from one step's gradient and update.

Noise keeps the weights in a cloud whose covariance C solves HC + CH = ηΣ/B, which adds tr(HC)/2 = η tr Σ / 4B to the
loss. An optimizer that divides by D has η gᵀD⁻¹g / 4 instead. The update shows η D⁻¹g itself, clipping included, so

    N = ⟨g, θ_before − θ_after⟩ / 4c

where g is the gradient of the loss, before clipping, and c is the share of its effect that momentum applies at once.
One step's value is noisy; N is its mean over steps.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from curv._torch import sample, shard

_SAMPLE = 1 << 13  # elements of each tensor


class StepSample:
    """Copies of a sample of one step's gradients and weights. It keeps no parameter alive, and waits for no device.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer, step = torch.optim.SGD([weight], lr=0.5), StepSample()
    >>> weight.sum().backward()
    >>> step.read_gradients([weight])
    >>> step.read_weights([weight])
    >>> _ = optimizer.step()
    >>> step.noise_loss([weight], [optimizer])  # 0.5 × 2 / 4
    tensor(0.2500)
    """

    def __init__(self) -> None:
        self.gradients: dict[int, Tensor] = {}  # by the parameters' ids
        self.weights: dict[int, Tensor] = {}
        self.has_sparse = False  # such gradients are left out

    def read_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Call it after the step's last backward pass, before clipping."""
        self.gradients = {}
        for parameter in parameters:
            if not parameter.is_leaf or (gradient := parameter.grad) is None:
                continue
            if gradient.layout != torch.strided:
                self.has_sparse = True
                continue
            weight, gradient = shard(parameter), shard(gradient)
            if gradient.stride() != weight.stride():  # the sample follows the order in memory
                gradient = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient.detach())
            self.gradients[id(parameter)] = _copy(gradient)

    def read_weights(self, parameters: Iterable[Tensor]) -> None:
        """Call it before the update."""
        self.weights = {id(parameter): _copy(parameter) for parameter in parameters if parameter.requires_grad}

    def noise_loss(self, parameters: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> Tensor | None:
        """Call it after the update. The result still has the gradients' loss scale. None if there was no gradient."""
        groups = [(group, _immediate_share(group)) for optimizer in optimizers for group in optimizer.param_groups]
        shares = {id(parameter): share for group, share in groups for parameter in group["params"]}
        default = groups[0][1] if groups else 1.0  # an optimizer of master weights does not hold the parameters
        terms = []
        for parameter in parameters:
            gradient, before = self.gradients.get(id(parameter)), self.weights.get(id(parameter))
            if gradient is None or before is None or not gradient.numel():
                continue
            after = sample(parameter, _SAMPLE)
            if gradient.shape == before.shape == after.shape and gradient.device == before.device == after.device:
                multiple = parameter.numel() * (1 + parameter.is_complex()) / after.numel()
                factor = multiple / (4 * shares.get(id(parameter), default))
                terms.append((before - after).mul_(gradient).sum().mul_(factor))
        if not terms:
            return None
        home = next((term.device for term in terms if not term.is_cpu), terms[0].device)
        return torch.stack([term if term.device == home else term.to(home, non_blocking=True) for term in terms]).sum()


def counts_apart(layer: type, optimizer_kind: str) -> bool:
    """Whether `noise_cost` needs the N of this class of layer by itself: that of normalisation layers under SGD."""
    return optimizer_kind == "SGD" and any("Norm" in kind.__name__ for kind in layer.__mro__)


def _copy(tensor: Tensor) -> Tensor:
    values = sample(tensor, _SAMPLE)
    return values.clone() if values.element_size() >= 4 else values.float()


def _immediate_share(group: Mapping[str, Any]) -> float:
    """The share of a gradient's whole effect on the weights that comes in its own step."""
    momentum = group["betas"][0] if "betas" in group else group.get("momentum")
    if momentum is None or not 0 <= (momentum := float(momentum)) < 1:
        return 1.0
    return 1 - momentum**2 if group.get("nesterov") else 1 - momentum
