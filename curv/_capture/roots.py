"""Square roots of the loss's Hessian: cotangents v with Σ vvᵀ = ∇²ℓᵢ for each example."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from curv._errors import CurvError
from curv._workload import graph
from curv._workload.loss_watcher import SoftmaxTerm
from curv._workload.objective import USE_HESSIAN, Cotangent, Objective

MAX_EXACT_ROWS = 100  # for each example; above it, `auto` samples
DEFAULT_SAMPLES = 4
_MAX_DENSE_OUTPUTS = 2048


class Root(ABC):
    count: int  # exact rows for each example, judging by shapes
    per_position: bool  # whether the loss has a term for each position of a sequence or image

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    @abstractmethod
    def exact(self) -> Iterator[Cotangent]:
        """Every row of the root."""

    @abstractmethod
    def _draw(self, uniforms: Tensor) -> Cotangent:
        """One random row, whose expected outer product is the Hessian, from (n, `_draws`) uniform numbers."""

    @property
    def _draws(self) -> int:
        return self.count

    def sampled(self, samples: int, seed: int, first_example: int = 0) -> Iterator[Cotangent]:
        """`samples` random rows. Each example has its own stream, so batch cuts do not change them."""
        indices = range(first_example, first_example + self._objective.size)
        for sample in range(samples):
            streams = (np.random.default_rng([seed % 2**64, index, sample]) for index in indices)
            uniforms = torch.from_numpy(np.stack([stream.random(self._draws) for stream in streams]))
            yield [part / samples**0.5 for part in self._draw(uniforms.to(self._objective.value.device))]


def _not_convex() -> CurvError:
    return CurvError(
        "The loss is not convex in the model's output, so it has no Gauss-Newton root (focal loss is one such). "
        + USE_HESSIAN
    )


class _SoftmaxRoot(Root):
    """Cross-entropy: s·(diag p − ppᵀ) at each position, in closed form with c − 1 rows."""

    def __init__(self, objective: Objective, term: SoftmaxTerm, slopes: Tensor, in_order: bool) -> None:
        super().__init__(objective)
        self._logits, self._in_order = term.logits, in_order
        self._scales = (slopes * term.target_mass()).flatten()
        if (self._scales < 0).any():
            raise _not_convex()
        positions = -(-len(self._scales) // objective.size)
        self.count = positions * (term.logits.shape[1] - 1)
        self.per_position = positions > 1

    @cached_property
    def _probabilities(self) -> Tensor:
        return self._logits.detach().movedim(1, -1).softmax(-1, self._scales.dtype).flatten(0, -2)

    @cached_property
    def _owners(self) -> Tensor:
        """The example that each position belongs to."""
        objective, positions = self._objective, len(self._scales)
        if self._in_order:
            return torch.arange(positions, device=self._scales.device) // (positions // objective.size)
        # The loss has sliced or permuted the output. Push the bits of the example's index through that map.
        seed = torch.zeros_like(self._logits, requires_grad=True)
        pulled = _pull_back(objective, self._logits, seed, create_graph=True)
        owners = torch.zeros_like(self._scales, dtype=torch.long)
        generator = torch.Generator().manual_seed(0)
        noise = [(torch.rand(part.shape, generator=generator) + 1).to(part) for part in pulled]
        for bit in range((objective.size - 1).bit_length()):
            chosen = (torch.arange(objective.size, device=owners.device) >> bit & 1)[:, None]
            tangents = [(part.view(objective.size, -1) * chosen).view_as(part) for part in noise]
            (pushed,) = torch.autograd.grad(pulled, seed, tangents, retain_graph=True)
            owners += (pushed != 0).any(1).flatten().long() << bit
        return owners

    @cached_property
    def _slots(self) -> Tensor:
        """Each position's rank among those of its example that count; -1 for the others."""
        active = self._scales.nonzero()[:, 0]
        owners, order = self._owners[active].sort(stable=True)
        slots = torch.full_like(self._owners, -1)
        slots[active[order]] = torch.arange(len(active), device=slots.device) - torch.searchsorted(owners, owners)
        return slots

    @property
    def _draws(self) -> int:
        return max(1, int(self._slots.max()) + 1)

    def _to_outputs(self, rows: Tensor) -> Cotangent:
        shape = self._logits.movedim(1, -1).shape
        return _pull_back(self._objective, self._logits, rows.view(shape).movedim(-1, 1).to(self._logits.dtype))

    def exact(self) -> Iterator[Cotangent]:
        # diag p − ppᵀ = √p (I − uuᵀ) √p with u = √p. The reflection that takes u to the last axis has
        # a basis of u's complement in its other rows.
        roots = self._probabilities.sqrt()
        mirror = roots.clone()
        mirror[:, -1] += 1
        mirror = mirror * roots / mirror[:, -1:]
        for slot in range(self._draws):
            scales = (self._scales * (self._slots == slot)).sqrt()
            for index in range(roots.shape[1] - 1):
                lengths = scales * roots[:, index]
                rows = mirror * -lengths[:, None]
                rows[:, index] += lengths
                yield self._to_outputs(rows)

    def _draw(self, uniforms: Tensor) -> Cotangent:
        probabilities = self._probabilities
        drawn = uniforms[self._owners, self._slots].to(probabilities)[:, None]
        labels = torch.searchsorted(probabilities.cumsum(1), drawn, right=True).clamp_max(probabilities.shape[1] - 1)
        lengths = self._scales.sqrt()[:, None]
        return self._to_outputs((probabilities * lengths).scatter_add_(1, labels, -lengths))


def _pull_back(objective: Objective, logits: Tensor, seed: Tensor, create_graph: bool = False) -> list[Tensor]:
    return list(torch.autograd.grad(logits, objective.points, seed, retain_graph=True, create_graph=create_graph))


class _AutogradRoot(Root):
    """Any convex loss, from Hessian-vector products: two if the Hessian is diagonal, else one for each output."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._gradient = self._flat(objective.gradient(create_graph=True))
        self.count = self._gradient.shape[1]
        self.per_position = any(sum(size > 1 for size in output.shape[1:]) > 1 for output in objective.outputs)
        ones = torch.ones_like(self._gradient)
        direction = (torch.rand(ones.shape, generator=torch.Generator().manual_seed(0)) + 1).to(ones)
        curvatures, self._bases = self._product(ones), None
        product = self._product(direction)
        if not product.isfinite().all():
            raise CurvError("The loss's second derivative is NaN or infinite at this output.")
        slack = torch.finfo(ones.dtype).eps ** 0.5
        if (product - curvatures * direction).abs().max() > slack * product.abs().max():
            curvatures, self._bases = torch.linalg.eigh(self._dense_hessians())
        if curvatures.min() < -slack * curvatures.abs().max():
            raise _not_convex()
        self._lengths = curvatures.clamp_min(0).sqrt()

    def _flat(self, parts: Cotangent) -> Tensor:
        return torch.cat([part.reshape(self._objective.size, -1) for part in parts], 1)

    def _product(self, vectors: Tensor) -> Tensor:
        objective, gradient = self._objective, self._gradient
        curved = graph.reaches(graph.edge_of(gradient), objective.edges)
        parts = [torch.zeros_like(output, dtype=gradient.dtype) for output in objective.outputs]
        if curved:
            try:
                found = torch.autograd.grad(gradient, objective.points, vectors, retain_graph=True, allow_unused=True)
            except RuntimeError as error:
                raise CurvError(f"Curvature needs the loss's second derivative: {error}") from error
            parts = [zero if part is None else part for part, zero in zip(found, parts, strict=True)]
        return self._flat(parts)

    def _dense_hessians(self) -> Tensor:
        if self.count > _MAX_DENSE_OUTPUTS:
            raise CurvError(
                f"The loss is neither one cross-entropy nor elementwise, and has {self.count} outputs for each "
                f"example; the limit for such a loss is {_MAX_DENSE_OUTPUTS}. Use `F.cross_entropy`. {USE_HESSIAN}"
            )
        axes = torch.eye(self.count).to(self._gradient)
        return torch.stack([self._product(axis.expand_as(self._gradient)) for axis in axes], 1)

    def _combined(self, coefficients: Tensor) -> Cotangent:
        rows = self._lengths * coefficients
        if self._bases is not None:
            rows = (self._bases @ rows[..., None])[..., 0]
        outputs = self._objective.outputs
        parts = rows.split([output.numel() // self._objective.size for output in outputs], 1)
        return [part.reshape(output.shape) for part, output in zip(parts, outputs, strict=True)]

    def exact(self) -> Iterator[Cotangent]:
        indices = torch.arange(self.count, device=self._lengths.device)
        return (self._combined(indices == index) for index in range(self.count))

    def _draw(self, uniforms: Tensor) -> Cotangent:
        # Random signs have the mean square of labels drawn from the model, with less variance.
        return self._combined(2 * (uniforms < 0.5) - 1)


def _softmax_root(objective: Objective) -> Root | None:
    """The closed form, if the loss is linear in one cross-entropy whose logits are linear in the outputs."""
    if len(objective.softmax_terms) != 1:
        return None
    (term,) = objective.softmax_terms
    total, edges = graph.edge_of(objective.total), objective.edges
    if term.logits.ndim < 2 or term.logits.shape[1] < 2 or graph.reaches(total, edges, stop=[term.losses[:2]]):
        return None
    precision = objective.outputs[0].dtype
    (slopes,) = torch.autograd.grad(objective.total, term.losses, create_graph=True)
    if slopes.requires_grad or not (term.applies_softmax or term.is_normalised(precision)):
        return None
    kinds = objective.steps_to(term)
    # log_softmax only shifts the logits, which changes neither the loss nor its root.
    shifted = "LogSoftmaxBackward0" in kinds and term.is_normalised(precision)
    if not kinds - ({"LogSoftmaxBackward0"} if shifted else set()) <= graph.REARRANGING:
        pulled = _pull_back(objective, term.logits, torch.zeros_like(term.logits, requires_grad=True), True)
        if any(graph.reaches(graph.edge_of(part), edges) for part in pulled):
            return None
    in_order = kinds <= graph.ORDER_PRESERVING and len(term.logits) % objective.size == 0
    return _SoftmaxRoot(objective, term, slopes, in_order)


def root_of(objective: Objective, parameters: Mapping[str, Tensor]) -> Root:
    """The root, or a refusal if the loss has no Gauss-Newton Hessian for these parameters."""
    objective.require_separable()
    if reached := objective.reached_directly(parameters):
        raise CurvError(
            f"The loss reaches `{reached[0]}` other than through the model's output, as an L2 penalty does, and "
            f"the Gauss-Newton Hessian would miss that. Leave the penalty out. {USE_HESSIAN}"
        )
    return _softmax_root(objective) or _AutogradRoot(objective)
