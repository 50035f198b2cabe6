"""The root of any convex loss, from Hessian-vector products with respect to the model's outputs."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from curv._capture.roots.root import Root, not_convex, pull_back
from curv._capture.roots.softmax_parts import SoftmaxPart, softmax_parts
from curv._errors import CurvError, from_signal_handler, is_out_of_memory
from curv._graph import graph
from curv._rows import coarsest, working_dtype
from curv._workload import Cotangent, Objective
from curv._workload.objective import USE_HESSIAN

_MAX_DENSE_OUTPUTS = 2048


class AutogradRoot(Root):
    """A diagonal Hessian takes two products. Any other is formed with one product per output, and decomposed.

    Above `_MAX_DENSE_OUTPUTS` outputs per example, the softmax terms are taken in closed form and the rest must be
    diagonal.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        with objective.outputs_apart():
            slopes = torch.autograd.grad(objective.curved_total, objective.points, create_graph=True)
        self._gradient = self._flat(slopes)
        self._sizes = [rows.shape[1] for rows in objective.outputs_by_example()]
        self._slack = torch.finfo(coarsest(part.dtype for part in slopes)).eps ** 0.5
        self._parts: list[SoftmaxPart] = []
        self._bases = None
        self.count = self._width = self._gradient.shape[1]
        self.per_position = any(_has_positions(output.shape, objective.size) for output in objective.outputs)
        curvatures = self._diagonal()
        if curvatures is None and self.count > _MAX_DENSE_OUTPUTS:
            self._parts = softmax_parts(objective, self._slack)
            if (curvatures := self._diagonal()) is None:
                raise CurvError(
                    f"The loss has {self.count} outputs an example, and above {_MAX_DENSE_OUTPUTS} it must add up "
                    f"from cross-entropy, KL divergence from a teacher, z-loss and elementwise terms. {USE_HESSIAN}"
                )
            self._width *= bool(curvatures.any())
            self.count = self._width + sum(part.count for part in self._parts)
        elif curvatures is None:
            axes = torch.eye(self.count, dtype=self._gradient.dtype, device=self._gradient.device)
            hessians = torch.stack([self._product(axis.expand_as(self._gradient)) for axis in axes], 1)
            curvatures, self._bases = torch.linalg.eigh(hessians)
        if curvatures.min() < -self._slack * curvatures.abs().max():
            raise not_convex()
        self._lengths = curvatures.clamp_min(0).sqrt()

    def _diagonal(self) -> Tensor | None:
        """The diagonal (n, outputs) of the Hessian minus its softmax terms. None if that matrix is not diagonal."""
        ones = torch.ones_like(self._gradient)
        direction = (torch.rand(ones.shape, generator=torch.Generator().manual_seed(0), device="cpu") + 1).to(ones)
        curvatures, product = self._product(ones), self._product(direction)
        if not product.isfinite().all():
            raise CurvError("The loss's second derivative is NaN or infinite at this output.")
        rounding = self._slack * product.abs().max()
        for part in self._parts:
            for found, vectors in ((curvatures, ones), (product, direction)):
                found.split(self._sizes, 1)[part.output].sub_(part.product(vectors.split(self._sizes, 1)[part.output]))
        if self._parts and product.abs().max() <= rounding:
            return torch.zeros_like(curvatures)
        return curvatures if (product - curvatures * direction).abs().max() <= rounding else None

    def _flat(self, parts: Cotangent) -> Tensor:
        rows = torch.cat([owners.flat(p) for owners, p in zip(self._objective.output_owners, parts, strict=True)], 1)
        return rows.to(working_dtype(rows.dtype))

    def _unflat(self, rows: Tensor) -> Cotangent:
        each = zip(self._objective.output_owners, rows.split(self._sizes, 1), self._objective.outputs, strict=True)
        return [owners.unflat(part, output.shape) for owners, part, output in each]

    def _product(self, vectors: Tensor) -> Tensor:
        """Each example's Hessian times its row of `vectors`, (n, outputs)."""
        if not graph.reaches(graph.edge_of(self._gradient), self._objective.edges):
            return torch.zeros_like(vectors)
        try:
            return self._flat(pull_back(self._objective, self._gradient, vectors))
        except RuntimeError as error:
            if is_out_of_memory(error) or from_signal_handler(error):
                raise
            raise CurvError(f"Curvature needs the loss's second derivative: {error}") from error

    def _combined(self, coefficients: Tensor) -> Tensor:
        """Each example's rows of the root, summed with `coefficients`: (n, outputs)."""
        rows = self._lengths * coefficients
        return rows if self._bases is None else (self._bases @ rows[..., None])[..., 0]

    def _with_part(self, rows: Tensor, part: SoftmaxPart, more: Tensor) -> Tensor:
        rows.split(self._sizes, 1)[part.output].add_(more)
        return rows

    def exact(self) -> Iterator[Cotangent]:
        indices = torch.arange(self._width, device=self._lengths.device)
        own = (self._combined(indices == index) for index in range(self._width))
        others = (self._with_part(torch.zeros_like(self._lengths), p, row) for p in self._parts for row in p.exact())
        return map(self._unflat, chain(own, others))

    @property
    def _draws(self) -> int:
        return self._width + sum(part.draws for part in self._parts)

    def _draw(self, uniforms: Tensor, share: float) -> Cotangent:
        own, *others = uniforms.split([self._width, *(part.draws for part in self._parts)], 1)
        # Random signs have the mean square of labels drawn from the model, with less variance.
        rows = self._combined(2 * (own < 0.5) - 1) if self._width else torch.zeros_like(self._lengths)
        for part, numbers in zip(self._parts, others, strict=True):
            self._with_part(rows, part, part.draw(numbers))
        return self._unflat(rows * share**0.5)


def _has_positions(shape: torch.Size, examples: int) -> bool:
    """Whether an output has more than one axis besides the batch's, as (n, T, classes) and (n·T, classes) do."""
    long_axes = sum(length > 1 for length in shape)
    return long_axes - (examples > 1 and examples in shape[:2]) > 1
