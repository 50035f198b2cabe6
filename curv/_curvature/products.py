"""Products of one batch's curvature matrix with vectors.

Each class multiplies by the sum over the batch's examples, and keeps the graph or rows that its products reuse."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from curv._errors import CurvError, from_signal_handler
from curv._graph import graph
from curv._linalg.matrix import inner, norm
from curv._rows import Rows, coarsest, tolerance, working_dtype
from curv._torch import dtype_of
from curv._workload.objective import Objective

Parts = Sequence[Tensor | None]  # None stands for zeros
_SMALL_LOSS = 2**-4


class NoSecondDerivative(CurvError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            f"The model or the loss cannot be differentiated twice: {cause}. Replace that operation, leave out "
            'the parameters before it with `params`, or use kind="ggn", which can do without.'
        )


@contextmanager
def _naming_missing_derivatives() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_missing = isinstance(error, NotImplementedError) or "not implemented" in str(error)
        if is_missing and not from_signal_handler(error):
            raise NoSecondDerivative(str(error).splitlines()[0].rstrip(".")) from error
        raise


def _are_finite(parts: Parts) -> bool:
    flags = [part.isfinite().all() for part in parts if part is not None]
    return not flags or bool(torch.stack(flags).all())


def _pull(outputs: Parts, inputs: Sequence[Any], cotangents: Parts, create_graph: bool = False) -> Parts:
    """Returns a vector-Jacobian product. Outputs that are None or have no graph are skipped."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(out, c.to(out.dtype)) for out, c in pairs if out is not None and c is not None and out.requires_grad]
    if not live:
        return [None] * len(inputs)
    found = torch.autograd.grad(
        [out for out, _ in live], inputs, [c for _, c in live], True, create_graph, allow_unused=True
    )
    return [part.to_dense() if part is not None and part.is_sparse else part for part in found]


def dtypes_in(nodes: Iterable[graph.Node]) -> set[torch.dtype]:
    """Returns the dtypes of these nodes' inputs, which reveal the use of autocast."""
    return {dtype_of(*edge) for node in nodes for edge in node.next_functions if edge[0] is not None}


def _first_loss_scale(objective: Objective) -> float:
    """Returns a power of two that keeps a small loss's derivatives from underflowing in float16, or else 1."""
    loss = abs(float(objective.total.detach())) / objective.size or torch.finfo(torch.float16).tiny
    nodes = graph.walk([graph.edge_of(objective.total)])
    if loss < _SMALL_LOSS and torch.float16 in dtypes_in(nodes):
        return 2.0 ** -math.frexp(loss)[1]
    return 1.0


def _custom_functions(nodes: list[graph.Node]) -> list[str]:
    return sorted({graph.kind_of(node) for node in nodes if graph.is_foreign(node)})


@contextmanager
def _noting_graphless_backwards(objective: Objective) -> Iterator[set[str]]:
    """Collects the custom Functions whose backward is given a gradient that has a graph, and returns one without."""
    names: set[str] = set()

    def note(name: str, wanted: list[bool], results: Parts, gradients: Parts) -> None:
        if any(gradient is not None and gradient.requires_grad for gradient in gradients):
            needed = (result for result, is_wanted in zip(results, wanted, strict=False) if is_wanted)
            if any(
                result is not None and not result.requires_grad and _may_be_nonzero(result, gradients)
                for result in needed
            ):
                names.add(name)

    with ExitStack() as hooks:
        for node in filter(graph.is_foreign, graph.walk([graph.edge_of(objective.value)])):
            wanted = [source is not None for source, _ in node.next_functions]
            hooks.enter_context(node.register_hook(partial(note, graph.kind_of(node), wanted)))
        yield names


def _may_be_nonzero(result: Tensor, gradients: Parts) -> bool:
    """False for a backward that returns zeros for a nonzero gradient. That stops the gradient, and needs no graph."""
    return bool(result.any()) or not any(gradient.any() for gradient in gradients if gradient is not None)


def _cause_of_asymmetry(nodes: list[graph.Node]) -> str:
    if custom := _custom_functions(nodes):
        return f"the backward of {', '.join(custom)} is not differentiable"
    if any(graph.kind_of(node).startswith("WeightNorm") for node in nodes):
        return "torch's fused weight norm has a wrong second derivative, and curv cannot replace it in scripted code"
    return (
        "its Hessian is not symmetric, so a hook changes the gradient on its way (`register_hook`), or torch has an "
        "operation's second derivative wrong"
    )


class GraphProduct(ABC):
    """Multiplies by backpropagating through the graph of the first derivatives, which is built once."""

    _derivatives: Parts
    _needs_second_derivatives = False  # of the model's operations, beyond a backward that is linear

    def __init__(self, objective: Objective, parameters: Mapping[str, Tensor]) -> None:
        self._objective, self._parameters = objective, list(parameters.values())
        # Edges stay valid when the user later converts the model, which gives each parameter a new node.
        self._edges = [get_gradient_edge(parameter) for parameter in self._parameters]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._loss_scale = _first_loss_scale(objective)
        with _noting_graphless_backwards(objective) as self._graphless:
            self._differentiate()

    @abstractmethod
    def _differentiate(self) -> None:
        """Build the graphs of the first derivatives."""

    @abstractmethod
    def _apply(self, parts: Parts) -> Parts: ...

    def _scaled_gradient(self, total: Tensor, inputs: Sequence[Any]) -> Parts:
        return _pull([total], inputs, [torch.ones_like(total) * self._loss_scale], create_graph=True)

    def _in_range(self, apply: Callable[[Parts], Parts], parts: Parts) -> Parts:
        """Returns `apply(parts)`, lowering the loss scale until the result does not overflow."""
        while True:
            with _naming_missing_derivatives():
                results = apply(parts)
            if self._loss_scale == 1 or _are_finite(results):
                return results
            self._loss_scale = 2.0 ** (math.log2(self._loss_scale) // 2)
            self._differentiate()

    def add(self, vectors: Tensor, totals: Tensor, factor: float) -> None:
        """Adds `factor` times the product with each row of `vectors`, (k, P), to that row of `totals`."""
        for vector, total in zip(vectors, totals, strict=True):
            parts = [v.view(p.shape) for v, p in zip(vector.split(self._sizes), self._parameters, strict=True)]
            parts = [part.clone() if part.storage_offset() % 2 else part for part in parts]  # for `view_as_complex`
            for target, product in zip(total.split(self._sizes), self._in_range(self._apply, parts), strict=True):
                if product is not None:
                    target.view(product.shape).add_(product, alpha=factor / self._loss_scale)

    def require_twice_differentiable(self, dtype: torch.dtype) -> None:
        """Raises if a backward builds no graph, or the matrix is asymmetric or zero because of a custom Function.

        Autograd would give a wrong second derivative there, without an error."""
        if self._graphless:
            raise NoSecondDerivative(f"the backward of {', '.join(sorted(self._graphless))} is not differentiable")
        roots = (part for part in (self._objective.value, *self._derivatives) if part is not None)
        nodes = list(graph.walk(map(graph.edge_of, roots)))
        custom = _custom_functions(nodes)
        if custom or self._needs_second_derivatives:
            cut = any(graph.kind_of(node) == "Error" for node in nodes)  # left by `once_differentiable`
            if (custom and cut) or not self._is_symmetric(dtype, nodes, may_be_zero=not custom):
                raise NoSecondDerivative(_cause_of_asymmetry(nodes))

    def _is_symmetric(self, dtype: torch.dtype, nodes: list[graph.Node], may_be_zero: bool) -> bool:
        """Whether uᵀAv = vᵀAu for random u and v, as far as rounding can tell."""
        generator, size = torch.Generator("cpu").manual_seed(0), sum(self._sizes)
        vectors = torch.randn(2, size, generator=generator, dtype=torch.float32, device="cpu")
        vectors = vectors.to(self._parameters[0].device, dtype).div_(size**0.5)
        products = torch.zeros_like(vectors)
        self.add(vectors, products, 1.0)
        if not products.any():
            return may_be_zero
        # In units where the gap is about ‖A − Aᵀ‖ / ‖A‖ times the products' norm.
        gap = abs(float(inner(vectors[0], products[1]) - inner(vectors[1], products[0]))) * size**0.5
        length = norm(products.flatten())
        dtypes = dtypes_in(nodes)
        if not gap > tolerance(coarsest([dtype, *dtypes])) * length:  # NaN has an error of its own
            return True
        # Rounding can be coarser than the types show, by cancellation or TF32. Then it also spoils linearity.
        excess = products.sum(0, keepdim=True)
        self.add(vectors.sum(0, keepdim=True), excess, -1.0)
        return gap <= min(20 * norm(excess[0]), 10 * tolerance(coarsest([torch.float16, *dtypes])) * length)


class HessianProduct(GraphProduct):
    """Hv = ∂(gᵀv)/∂θ (Pearlmutter 1994)."""

    _needs_second_derivatives = True

    def _differentiate(self) -> None:
        self._derivatives = self._scaled_gradient(self._objective.total, self._edges)

    def _apply(self, parts: Parts) -> Parts:
        return _pull(self._derivatives, self._edges, parts)


class GaussNewtonProduct(GraphProduct):
    """Jᵀ(∇²ℓ (Jv)) (Schraudolph 2002). Jv is the derivative of the linear map u ↦ Jᵀu, whose graph is kept."""

    def _differentiate(self) -> None:
        outputs = self._objective.outputs
        self._seeds = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        self._derivatives = _pull(outputs, self._edges, self._seeds, create_graph=True)
        self._differentiate_loss()

    def _differentiate_loss(self) -> None:
        with self._objective.outputs_apart():
            self._slopes = self._scaled_gradient(self._objective.curved_total, self._objective.points)

    def _push(self, parts: Parts) -> Parts:
        """Returns Jv."""
        return _pull(self._derivatives, self._seeds, parts)

    def _push_and_curve(self, parts: Parts) -> tuple[Parts, Parts]:
        """Jv and ∇²ℓ Jv."""
        pushed = self._push(parts)
        with self._objective.outputs_apart():
            return pushed, _pull(self._slopes, self._objective.points, pushed)

    def _apply(self, parts: Parts) -> Parts:
        return _pull(self._objective.outputs, self._edges, self._push_and_curve(parts)[1])

    def along(self, direction: Parts) -> float:
        """Returns vᵀAv, which takes one backward pass fewer than Av."""

        def terms(parts: Parts) -> Parts:
            pairs = zip(*self._push_and_curve(parts), strict=True)
            return [(a.to(working_dtype(b.dtype)) * b).sum() for a, b in pairs if a is not None and b is not None]

        return sum(float(term) for term in self._in_range(terms, direction) if term is not None) / self._loss_scale


class OutputProduct(GaussNewtonProduct):
    """A Gauss-Newton product whose `along` takes Jv, a direction of the outputs, in place of v."""

    def _differentiate(self) -> None:
        self._differentiate_loss()

    def _push(self, parts: Parts) -> Parts:
        return parts


class RowProduct:
    """Vᵀ(Vv) for stacks of rows V, which need no second derivative."""

    def __init__(self, stacks: Iterable[Mapping[str, Rows]]) -> None:
        self._stacks = stacks

    def add(self, vectors: Tensor, totals: Tensor, factor: float) -> None:
        for stack in self._stacks:
            sizes = [rows.size for rows in stack.values()]
            for vector, total in zip(vectors, totals, strict=True):
                parts = zip(stack.values(), vector.split(sizes), strict=True)
                weights = torch.stack([rows.matvec(part) for rows, part in parts]).sum(0) * factor
                for rows, target in zip(stack.values(), total.split(sizes), strict=True):
                    target += rows.rmatvec(weights)
