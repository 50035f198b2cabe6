"""The sharpness of the user's own loss, from the graph that is about to be backpropagated."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._curvature.products import HessianProduct
from curv._curvature.stability import UpdateRule, flat_scale, rate_from
from curv._errors import CurvError, InputError, MemoryLimitError
from curv._linalg.lanczos import Eigenpairs, lanczos
from curv._linalg.matrix import Matrix, norm
from curv._monitor.reruns import collective_in, repeatable, undisturbed
from curv._optimizers import NoStepYet, divisors
from curv._rows import working_dtype
from curv._rows.norms import sq_norm
from curv._workload import graph

_TOLERANCE = 0.03  # of the residual; the eigenvalue's own error is about its square
_MAX_PRODUCTS = 24
_FEWEST_PRODUCTS = 3  # they gave 0.7 to 1 of the eigenvalue on ten models
_SET_UP_PRODUCTS = 3  # what the gradient and the test of symmetry cost
_MOST_VECTORS, _FEWEST_VECTORS = 20, 11  # of the parameters' size; Lanczos restarts to stay within them
_MOST_SCALE = 1024.0  # second derivatives overflow float16 before the gradients do
_MAX_TRIES = 3  # in one step; a line search throws dozens of gradients away
_NO_TIME = "The stable rate waits for the next measurement, to save time"


class Sharpness(NamedTuple):
    value: float
    shares: dict[str, float]  # each parameter's part of the top eigenvector's squared norm
    rate: float | None  # the largest stable learning rate
    caveat: str  # why that rate is missing, or not to be trusted
    is_rough: bool = False  # whether the search was cut short to save time, so that `value` errs low

    @property
    def is_hurried(self) -> bool:
        return self.is_rough or self.caveat == _NO_TIME


class _Pace:
    """Called after each product. It goes by the quickest, since an import or another program may hold one up."""

    def __init__(self, seconds: float) -> None:
        self.products, self._seconds = 0, seconds
        self._quickest, self._last = math.inf, perf_counter()

    def __call__(self) -> bool:
        """Whether to stop."""
        now = perf_counter()
        self.products, self._quickest, self._last = self.products + 1, min(self._quickest, now - self._last), now
        return self.products >= _FEWEST_PRODUCTS and not self.allows(1)

    def allows(self, further: int) -> bool:
        return (_SET_UP_PRODUCTS + self.products + further) * self._quickest <= self._seconds


class SharpnessWatch:
    """Measures the first backward pass of one optimizer step, which stands for all of them.

    `passes` is how many the step is expected to have, and `verified` says that an earlier step's graph could be
    differentiated twice. It tries to stay within `seconds`. Nothing that fails here reaches the user's `backward()`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        optimizer: Any,
        scaler: Any,
        *,
        passes: int,
        verified: bool,
        ranks: int,
        timing: AbstractContextManager[None],
        seconds: float,
    ) -> None:
        self._model, self._parameters, self._optimizer, self._scaler = model, parameters, optimizer, scaler
        self._expected, self._ranks, self._timing = passes, ranks, timing
        self._verified, self._seconds = verified, seconds
        self._found: Sharpness | None = None
        self._witness: Tensor | None = None  # a parameter that the measured pass gives a gradient
        self._tries = 0
        self.passes = 0
        self.failure = ""

    def listen(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> None:
        if self.failure:
            return
        with self._timing:
            try:
                self._take(roots, gradients)
            except Exception as error:  # only its text is kept: its traceback would hold the graph
                self.failure = str(error) if isinstance(error, CurvError) else f"{type(error).__name__}: {error}"

    def result(self) -> Sharpness | None:
        """For the sum of the step's losses. None if there was no finite one."""
        if (found := self._found) is None:
            return None
        excess = self.passes / self._expected  # exact but for weight decay's part in the rate
        return found._replace(value=found.value * excess, rate=found.rate and found.rate / excess)

    def _take(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> None:
        nodes = list(graph.walk(graph.edge_of(root) for root in roots))
        leaves = set(map(id, graph.leaves(nodes)))
        reached = [parameter for parameter in self._parameters.values() if id(parameter) in leaves]
        if not reached:
            return
        if self._witness is not None and self._witness.grad is None:
            self.forget()
        self.passes += 1
        if self.passes == 1 and self._tries < _MAX_TRIES:
            self._witness, self._tries = reached[-1], self._tries + 1
            if self._ranks > 1 and (function := collective_in(nodes)):
                raise CurvError(f"{function} would wait for the other ranks")
            with undisturbed(self._model, reached[0].device), repeatable(nodes):
                self._found = self._measure(roots, gradients)

    def forget(self) -> None:
        """The passes so far were not this step's: their gradients have been thrown away."""
        self._found, self._witness, self.passes = None, None, 0

    def _measure(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> Sharpness | None:
        if any(root.numel() != 1 for root in roots):
            raise CurvError("backward() was called on a tensor that is not a scalar loss")
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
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
        pace = _Pace(self._seconds)
        top = _top(hessian, product.flat_gradient(), pace)
        value, parts = float(top.values), top.vectors.flatten().split([p.numel() for p in self._parameters.values()])
        shares = dict(zip(self._parameters, torch.stack([sq_norm(part) for part in parts]).tolist(), strict=True))
        converged, hurried = top.converged, not pace.allows(pace.products)
        del top, parts
        rate, caveat = self._stable_rate(product, hessian, value, hurried)
        return Sharpness(value, shares, rate, caveat, hurried and not converged)

    def _stable_rate(
        self, product: "_LiveProduct", hessian: Matrix, top: float, hurried: bool
    ) -> tuple[float | None, str]:
        if self._optimizer is None:
            return None, ""
        try:
            rule = UpdateRule.of(self._optimizer, self._parameters)
            gradients = {name: None if g is None else g * self._expected for name, g in product.gradients.items()}
            scale, sign = flat_scale(divisors(self._optimizer, self._parameters), gradients), rule.sign
        except NoStepYet:
            return None, ""
        except InputError:
            return None, f"No stable rate is known for this {self._optimizer.__class__.__name__}"
        del gradients
        start = product.flat_gradient() if scale is None else product.flat_gradient().mul_(scale)
        if scale is None and sign > 0 and len(set(rule.responses)) == 1:  # the same eigenvector leads: spare the passes
            hessian = Matrix(lambda vectors: vectors * top, 1, hessian.dtype, hessian.device)
            rule, start = UpdateRule(rule.responses[:1], [1]), start[:1]
        elif hurried:
            return None, _NO_TIME
        return rate_from(float(_top(rule.sharpness(hessian, scale, sign), start).values)), rule.caveat


class _Loss(NamedTuple):
    """As much of an `Objective` as a Hessian product reads."""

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
class _Guided(Matrix):
    """Its random vectors lean half toward `guide`."""

    guide: Tensor | None = None

    def uniform(self, count: int, generator: torch.Generator) -> Tensor:
        vectors = super().uniform(count, generator)
        if self.guide is not None and self.size > 1 and (length := norm(self.guide)):
            vectors.add_(self.guide, alpha=norm(vectors[0]) / length)
        return vectors


def _top(matrix: Matrix, gradient: Tensor, gives_up: Callable[[], bool] = lambda: False) -> Eigenpairs:
    """The gradient lies largely along the sharpest directions, so a start near it saves products."""
    matrix = replace(_Guided(**vars(matrix)), guide=gradient, capacity=matrix.capacity - 1)
    generator = torch.Generator("cpu").manual_seed(0)
    return lanczos(
        matrix, 1, largest=True, tol=_TOLERANCE, max_products=_MAX_PRODUCTS, generator=generator, gives_up=gives_up
    )
