"""N, the part of the loss that is due to gradient noise, from one step's gradient and update.

Noise keeps the weights in a cloud whose covariance C solves HC + CH = ηΣ/B, which adds tr(HC)/2 = η tr Σ / 4B to the
loss. An optimizer that divides by D has η gᵀD⁻¹g / 4 instead. The update shows η D⁻¹g itself, clipping included, so

    N = ⟨g, θ_before − θ_after⟩ / 4c

where g is the gradient of the loss, before clipping, and c is the share of its effect that momentum applies at once.
One step's value is noisy; N is its mean over steps.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from curv._torch import sample, shard

_SAMPLE = 1 << 13  # elements of each tensor
_OUTPUT_SHARE = 0.1  # fitted to sweeps


class StepSample:
    """Copies of a sample of one step's gradients and weights. It keeps no parameter alive, and waits for no device.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer, step = torch.optim.SGD([weight], lr=0.5), StepSample()
    >>> weight.sum().backward()
    >>> step.read_gradients([weight])
    >>> step.read_weights([weight])
    >>> _ = optimizer.step()
    >>> step.reading([weight], [optimizer], step.weights)  # N is 0.5 × 2 / 4
    tensor([0.2500, 0.2500, 2.0000])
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

    def reading(
        self, parameters: Iterable[Tensor], optimizers: Sequence[Optimizer], tracked: Container[int]
    ) -> Tensor | None:
        """After the update: N, its part in scales, and the squared norm of the `tracked` ids' weights.

        The part in scales is that of biases and gains, and a share of the matrix with the most N for each weight, which
        is usually the output layer. Both noises still have the gradients' loss scale. None if there was no gradient.
        """
        groups = [(group, _immediate_share(group)) for optimizer in optimizers for group in optimizer.param_groups]
        shares = {id(parameter): share for group, share in groups for parameter in group["params"]}
        default = groups[0][1] if groups else 1.0  # an optimizer of master weights does not hold the parameters
        in_vectors: list[Tensor] = []
        in_matrices: list[Tensor] = []
        squares, per_weight = [], []
        for parameter in parameters:
            gradient, before = self.gradients.get(id(parameter)), self.weights.get(id(parameter))
            if before is None or not before.numel():
                continue
            multiple = parameter.numel() * (1 + parameter.is_complex()) / before.numel()
            if id(parameter) in tracked:
                squares.append(before.square().sum().mul_(multiple))
            if gradient is None:
                continue
            after = sample(parameter, _SAMPLE)
            if gradient.shape == before.shape == after.shape and gradient.device == before.device == after.device:
                factor = multiple / (4 * shares.get(id(parameter), default))
                noise = (before - after).mul_(gradient).sum().mul_(factor)
                (in_vectors if parameter.ndim <= 1 else in_matrices).append(noise)
                per_weight += [] if parameter.ndim <= 1 else [noise / parameter.numel()]
        if not (noises := in_vectors + in_matrices):
            return None
        zero = next((noise for noise in noises if not noise.is_cpu), noises[0]).new_zeros(())
        vectors, matrices = _stacked(in_vectors, zero).sum(), _stacked(in_matrices, zero)
        in_output = matrices.gather(0, _stacked(per_weight, zero).argmax(0, keepdim=True))[0]
        return torch.stack(
            [vectors + matrices.sum(), vectors + _OUTPUT_SHARE * in_output, _stacked(squares, zero).sum()]
        )


def _stacked(terms: list[Tensor], zero: Tensor) -> Tensor:
    """`zero` and the terms, on its device."""
    home = zero.device
    return torch.stack([zero, *(t if t.device == home else t.to(home, non_blocking=True) for t in terms)])


def _copy(tensor: Tensor) -> Tensor:
    values = sample(tensor, _SAMPLE)
    return values.clone() if values.element_size() >= 4 else values.float()


def _immediate_share(group: Mapping[str, Any]) -> float:
    """The share of a gradient's whole effect on the weights that comes in its own step."""
    momentum = group["betas"][0] if "betas" in group else group.get("momentum")
    if momentum is None or not 0 <= (momentum := float(momentum)) < 1:
        return 1.0
    return 1 - momentum**2 if group.get("nesterov") else 1 - momentum
