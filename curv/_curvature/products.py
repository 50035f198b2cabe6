"""Products of one batch's curvature with vectors. Each class holds what its products share.

All multiply by the sum over the batch's examples, and add the result into flat vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from curv._errors import CurvError
from curv._rows import Rows, tolerance
from curv._workload import graph
from curv._workload.objective import Objective

Parts = Sequence[Tensor | None]  # None stands for zeros


class NoSecondDerivative(CurvError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            f"The model or the loss cannot be differentiated twice: {cause}. Replace that operation, leave out "
            'the parameters before it with `params`, or use kind="ggn", which can do without.'
        )


def _pull(outputs: Parts, inputs: Sequence[Any], cotangents: Parts, create_graph: bool = False) -> Parts:
    """A vector-Jacobian product, through whichever outputs depend on anything."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(out, c.to(out.dtype)) for out, c in pairs if out is not None and c is not None and out.requires_grad]
    if not live:
        return [None] * len(inputs)
    found = torch.autograd.grad(
        [out for out, _ in live], inputs, [c for _, c in live], True, create_graph, allow_unused=True
    )
    return [part.to_dense() if part is not None and part.is_sparse else part for part in found]


class GraphProduct(ABC):
    """Backward passes through a graph that is built once."""

    _derivatives: Parts

    def __init__(self, objective: Objective, parameters: Mapping[str, Tensor]) -> None:
        self._objective, self._parameters = objective, list(parameters.values())
        # Edges stay valid when the user later converts the model, which gives each parameter a new node.
        self._edges = [get_gradient_edge(parameter) for parameter in self._parameters]
        self._sizes = [parameter.numel() for parameter in self._parameters]

    @abstractmethod
    def _apply(self, parts: Parts) -> Parts: ...

    def add(self, vectors: Tensor, totals: Tensor, factor: float) -> None:
        for vector, total in zip(vectors, totals, strict=True):
            parts = [v.view(p.shape) for v, p in zip(vector.split(self._sizes), self._parameters, strict=True)]
            try:
                products = self._apply(parts)
            except RuntimeError as error:
                if isinstance(error, NotImplementedError) or "not implemented" in str(error):
                    raise NoSecondDerivative(str(error).splitlines()[0].rstrip(".")) from error
                raise
            for target, product in zip(total.split(self._sizes), products, strict=True):
                if product is not None:
                    target.view(product.shape).add_(product, alpha=factor)

    def require_twice_differentiable(self, dtype: torch.dtype) -> None:
        """A custom Function can cut the graph in its backward, unseen. That leaves the matrix asymmetric."""
        roots = [graph.edge_of(part) for part in (self._objective.value, *self._derivatives) if part is not None]
        nodes = list(graph.walk(roots))
        custom = sorted({graph.kind_of(node) for node in nodes if isinstance(node, BackwardCFunction)})
        if not custom:
            return
        vectors = torch.randn(2, sum(self._sizes), generator=torch.Generator().manual_seed(0))
        vectors = vectors.to(self._parameters[0].device, dtype)
        products = torch.zeros_like(vectors)
        self.add(vectors, products, 1.0)
        forms = vectors @ products.T
        slack = max(tolerance(tensor.dtype) for tensor in (*self._parameters, *self._objective.outputs))
        cut = any(graph.kind_of(node) == "Error" for node in nodes)  # left by `once_differentiable`
        if cut or not products.any() or (forms[0, 1] - forms[1, 0]).abs() > 10 * slack * products.norm():
            raise NoSecondDerivative(f"the backward of {', '.join(custom)} is not differentiable")


class HessianProduct(GraphProduct):
    """Hv = ∂(gᵀv)/∂θ (Pearlmutter 1994)."""

    def __init__(self, objective: Objective, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(objective, parameters)
        total = objective.total
        self._derivatives = _pull([total], self._edges, [torch.ones_like(total)], create_graph=True)

    def _apply(self, parts: Parts) -> Parts:
        return _pull(self._derivatives, self._edges, parts)


class GaussNewtonProduct(GraphProduct):
    """Jᵀ(∇²ℓ (Jv)) (Schraudolph 2002). Jv is the derivative of the linear map u ↦ Jᵀu, whose graph is kept."""

    def __init__(self, objective: Objective, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(objective, parameters)
        self._seeds = [torch.zeros_like(output, requires_grad=True) for output in objective.outputs]
        self._derivatives = _pull(objective.outputs, self._edges, self._seeds, create_graph=True)
        self._slopes = objective.gradient(create_graph=True)

    def _apply(self, parts: Parts) -> Parts:
        pushed = _pull(self._derivatives, self._seeds, parts)
        curved = _pull(self._slopes, self._objective.points, pushed)
        return _pull(self._objective.outputs, self._edges, curved)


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
