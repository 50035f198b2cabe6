"""The sharpness of the user's own loss, from the graph that is about to be backpropagated."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curv._budget import Budget
from curv._curvature.products import HessianProduct
from curv._curvature.stability import UpdateRule, flat_scale, rate_from
from curv._errors import CurvError, InputError, MemoryLimitError, from_signal_handler
from curv._graph import graph
from curv._linalg.lanczos import Eigenpairs, lanczos
from curv._linalg.matrix import Matrix, norm
from curv._monitor.reruns import obstacle_to_rerun, rerunning
from curv._monitor.second_derivatives import with_second_derivatives
from curv._optimizers import divisors
from curv._rows import working_dtype
from curv._rows.norms import sq_norm
from curv._torch import BackwardCall, scaler_of

_TOLERANCE = 0.03  # of the residual; the eigenvalue's own error is about its square
_MAX_PRODUCTS = 60
_MOST_VECTORS, _FEWEST_VECTORS = 20, 11  # parameter-sized Lanczos vectors; it restarts to stay within them
_MOST_SCALE = 1024.0  # second derivatives overflow float16 before the gradients do
_MAX_TRIES = 3  # in one step; a line search throws dozens of gradients away
_NOT_CONVERGED = f"its search has not converged after {_MAX_PRODUCTS} Hessian products"


class Sharpness(NamedTuple):
    """One sharpness measurement. Values that are not known are NaN."""

    value: float
    shares: dict[str, float]  # each parameter's part of the top eigenvector's squared norm
    preconditioned: float = math.nan  # in the optimizer's coordinates
    is_adaptive: bool = False  # whether those differ from the plain ones
    rate: float = math.nan  # the largest stable learning rate
    caveat: str = ""  # why that rate says little about later steps


class SharpnessListener:
    """Measures the first backward pass of one optimizer step, which stands for all of them.

    `passes` is how many the step is expected to have, and `verified` says that an earlier step's graph could be
    differentiated twice. Nothing that fails here reaches the user's `backward()`.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        optimizer: Any,
        scaler: Any,
        *,
        passes: int,
        verified: bool,
        timing: AbstractContextManager[None],
    ) -> None:
        self._parameters, self._optimizer, self._scaler = parameters, optimizer, scaler
        self._expected, self._verified, self._timing = passes, verified, timing
        self._found: Sharpness | None = None
        self._marker: Tensor | None = None  # a parameter of the measured pass: no `.grad` means that it was discarded
        self._tries = 0
        self.passes = 0
        self.skipped = ""  # what this step gives no value for, and why
        self.failure = ""  # why no later step should try

    def listen(self, backward: BackwardCall) -> None:
        if self.failure:
            return
        with self._timing:
            try:
                self._take(backward)
            except Exception as error:  # only its text is kept: its traceback would hold the graph
                if from_signal_handler(error):
                    raise
                self.failure = str(error) if isinstance(error, CurvError) else f"{type(error).__name__}: {error}"

    def result(self) -> Sharpness | None:
        """For the sum of the step's losses. None if there was no finite one."""
        if (found := self._found) is None:
            return None
        excess = self.passes / self._expected  # corrects for the real number of passes; inexact with weight decay
        return found._replace(
            value=found.value * excess, preconditioned=found.preconditioned * excess, rate=found.rate / excess
        )

    def _take(self, backward: BackwardCall) -> None:
        edges = (graph.edge_of(root) if isinstance(root, Tensor) else root[:2] for root in backward.roots)
        nodes = list(graph.walk(edges))
        leaves = set(map(id, graph.leaves(nodes)))
        reached = [parameter for parameter in self._parameters.values() if id(parameter) in leaves]
        if not reached:
            return
        if self._marker is not None and self._marker.grad is None:
            self.forget()
        self.passes += 1
        if self.passes == 1 and self._tries < _MAX_TRIES:
            self._marker, self._tries = reached[-1], self._tries + 1
            if backward.inputs and not set(map(id, backward.inputs)).issuperset(map(id, reached)):
                self.skipped = "the sharpness: backward(inputs=...) trains only some parameters. Name them in `params`"
                return
            if obstacle := obstacle_to_rerun(nodes, reached[0].device, twice=True):
                self.skipped = f"the sharpness: it takes extra backward passes, and {obstacle}"
                return
            with rerunning(reached[0].device), with_second_derivatives(nodes):
                self._found = self._measure(backward.roots, backward.gradients)

    def forget(self) -> None:
        """The passes so far were not this step's: their gradients have been thrown away."""
        self._found, self._marker, self.passes = None, None, 0

    def _measure(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> Sharpness | None:
        if any(root.numel() != 1 for root in roots):
            raise CurvError("backward() was called on a tensor that is not a scalar loss")
        scaler = scaler_of(roots[0]) if self._scaler is None else self._scaler
        scale = 1.0 if scaler is None else float(scaler.get_scale())
        terms = [(root * gradient.detach()).sum() for root, gradient in zip(roots, gradients, strict=True)]
        loss = torch.stack(terms).sum() / scale
        if not torch.isfinite(loss):
            return None
        product = _LiveProduct(loss, self._parameters, scale)
        hessian = product.matrix(self._expected)
        if not all(part is None or part.isfinite().all() for part in product.gradients.values()):
            return None
        if not self._verified:
            product.require_twice_differentiable(hessian.dtype)
        top = _top(hessian, product.flat_gradient())
        if not top.converged:
            self.skipped = f"the sharpness: {_NOT_CONVERGED}"
            return None
        value, parts = float(top.values), top.vectors.flatten().split([p.numel() for p in self._parameters.values()])
        shares = dict(zip(self._parameters, torch.stack([sq_norm(part) for part in parts]).tolist(), strict=True))
        del top, parts
        found = Sharpness(value, shares)
        return found if self._optimizer is None else self._with_optimizer(found, product, hessian)

    def _with_optimizer(self, found: Sharpness, product: "_LiveProduct", hessian: Matrix) -> Sharpness:
        try:
            rule = UpdateRule.of(self._optimizer, self._parameters)
            gradients = {name: None if g is None else g * self._expected for name, g in product.gradients.items()}
            scale, sign = flat_scale(divisors(self._optimizer, self._parameters), gradients), rule.sign
        except InputError:  # an optimizer of another kind, or one that has not stepped
            return found
        del gradients
        start, top, caveat = product.flat_gradient(), found.value, rule.caveat
        if scale is not None:
            scaled = UpdateRule.of(None, self._parameters).sharpness(hessian, scale, 1)  # D^-½ H D^-½
            top = self._top_value(scaled, start.mul_(scale))
            del scaled
        found = found._replace(preconditioned=top, is_adaptive=scale is not None)
        if math.isnan(top):
            return found
        if sign > 0 and len(set(rule.responses)) == 1 and (scale is None or not rule.responses[0].l2):
            # The same eigenvector leads, so one dimension is enough.
            hessian = Matrix(lambda vectors: vectors * top, 1, hessian.dtype, hessian.device)
            rule, start, scale = UpdateRule(rule.responses[:1], [1]), start[:1], None
        limit = self._top_value(rule.sharpness(hessian, scale, sign), start)
        return found if math.isnan(limit) else found._replace(rate=rate_from(limit), caveat=caveat)

    def _top_value(self, matrix: Matrix, guide: Tensor) -> float:
        if (top := _top(matrix, guide)).converged:
            return float(top.values)
        self.skipped = f"the stable rate: {_NOT_CONVERGED}"
        return math.nan


class _Loss(NamedTuple):
    """The fields of `Objective` that `HessianProduct` reads."""

    value: Tensor
    total: Tensor
    outputs: tuple[Tensor, ...]  # for their types
    size: float  # in float16, derivatives are taken of the loss times size / loss


class _LiveProduct(HessianProduct):
    def __init__(self, loss: Tensor, parameters: Mapping[str, Tensor], scale: float) -> None:
        first = next(iter(parameters.values()))
        self._dtype, self._device = working_dtype(first.dtype), first.device
        self._size = sum(parameter.numel() for parameter in parameters.values())
        budget, vector = Budget(None, self._device), self._size * self._dtype.itemsize
        self._capacity = _MOST_VECTORS if budget.fits(_MOST_VECTORS * vector) else int(budget.limit / vector)
        if self._capacity < _FEWEST_VECTORS:
            raise MemoryLimitError(f"{_FEWEST_VECTORS} copies of the parameters do not fit in half the free memory")
        objective: Any = _Loss(loss, loss, (loss if scale == 1 else loss.half(),), min(scale, _MOST_SCALE))
        super().__init__(objective, parameters)
        parts = zip(parameters, self._derivatives, strict=True)
        self.gradients = {name: None if part is None else part.detach() / self._loss_scale for name, part in parts}

    def flat_gradient(self) -> Tensor:
        pairs = zip(self.gradients.values(), self._parameters, strict=True)
        parts = [(torch.zeros_like(parameter) if part is None else part).flatten() for part, parameter in pairs]
        return torch.cat(parts).to(self._dtype)

    def matrix(self, factor: float) -> Matrix:
        def multiply(vectors: Tensor) -> Tensor:
            products = torch.zeros_like(vectors)
            self.add(vectors, products, factor)
            return products

        return Matrix(multiply, self._size, self._dtype, self._device, self._capacity)


@dataclass(frozen=True)
class _WarmStarted(Matrix):
    """A matrix whose random start vectors have `guide` added, at equal norm."""

    guide: Tensor | None = None

    def uniform(self, count: int, generator: torch.Generator) -> Tensor:
        vectors = super().uniform(count, generator)
        if self.guide is not None and self.size > 1 and (length := norm(self.guide)):
            vectors.add_(self.guide, alpha=norm(vectors[0]) / length)
        return vectors


def _top(matrix: Matrix, gradient: Tensor) -> Eigenpairs:
    """The top eigenpair, by Lanczos. It starts near the gradient, which lies mostly along the sharpest directions."""
    matrix = replace(_WarmStarted(**vars(matrix)), guide=gradient, capacity=matrix.capacity - 1)
    generator = torch.Generator("cpu").manual_seed(0)
    return lanczos(matrix, 1, largest=True, tol=_TOLERANCE, max_products=_MAX_PRODUCTS, generator=generator)
