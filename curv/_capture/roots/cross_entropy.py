"""The root of one cross-entropy, in closed form."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from curv._capture.roots.root import Root, not_convex, pull_back
from curv._graph import graph
from curv._graph.cut import Cotangent
from curv._rows import working_dtype
from curv._workload.loss_watcher import is_normalised
from curv._workload.objective import Objective

_CACHED = 2**19  # logits in a chunk that should stay in the CPU's cache


class SoftmaxRoot(Root):
    """The root of s·(diag p − ppᵀ) at each position, with c − 1 rows for c classes.

    `logits` is (N, c, ...), and `scales` holds s for each position. `in_order` says that the positions are grouped by
    example, in batch order.
    """

    def __init__(self, objective: Objective, logits: Tensor, scales: Tensor, in_order: bool) -> None:
        super().__init__(objective)
        self._logits, self._in_order, self._scales = logits, in_order, scales.flatten()
        if (self._scales < 0).any():
            raise not_convex()
        positions = -(-len(self._scales) // objective.size)
        self.count = positions * (logits.shape[1] - 1)
        self.per_position = positions > 1

    def _probabilities(self) -> Tensor:
        """(positions, c)."""
        return self._logits.detach().movedim(1, -1).softmax(-1, self._scales.dtype).flatten(0, -2)

    @cached_property
    def _owners(self) -> Tensor:
        """The example that each position belongs to."""
        objective, positions = self._objective, len(self._scales)
        if self._in_order:
            return torch.arange(positions, device=self._scales.device) // (positions // objective.size)
        # The loss has sliced or permuted the output. Send each bit of the example's index through that map.
        seed = torch.zeros_like(self._logits, requires_grad=True)
        pulled = pull_back(objective, self._logits, seed, create_graph=True)
        owners = torch.zeros_like(self._scales, dtype=torch.long)
        generator = torch.Generator().manual_seed(0)
        noise = [(torch.rand(part.shape, generator=generator, device="cpu") + 1).to(part) for part in pulled]
        for bit in range((objective.size - 1).bit_length()):
            chosen = torch.arange(objective.size, device=owners.device) >> bit & 1
            tangents = objective.cut.weighted(noise, chosen)
            (pushed,) = torch.autograd.grad(pulled, seed, tangents, retain_graph=True)
            owners += (pushed != 0).any(1).flatten().long() << bit
        return owners

    @cached_property
    def _slots(self) -> Tensor:
        """Each position's index among its example's positions with a nonzero scale, or -1 if its scale is zero."""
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
        return pull_back(self._objective, self._logits, rows.view(shape).movedim(-1, 1).to(self._logits.dtype))

    def exact(self) -> Iterator[Cotangent]:
        # diag p − ppᵀ = √p (I − uuᵀ) √p with u = √p. The Householder reflection that maps u to the last
        # axis has an orthonormal basis of u's complement in its other rows.
        roots = self._probabilities().sqrt_()
        reflection = roots.clone()
        reflection[:, -1] += 1
        reflection = reflection * roots / reflection[:, -1:]
        for slot in range(self._draws):
            scales = (self._scales * (self._slots == slot)).sqrt()
            for index in range(roots.shape[1] - 1):
                lengths = scales * roots[:, index]
                rows = reflection * -lengths[:, None]
                rows[:, index] += lengths
                yield self._to_outputs(rows)

    @cached_property
    def _for_draws(self) -> tuple[Tensor, Tensor]:
        """The probabilities in the logits' working dtype, and their cumulative sums in the scales' dtype."""
        probabilities = self._probabilities()
        return probabilities.to(working_dtype(self._logits.dtype), copy=True), probabilities.cumsum_(1)

    def _draw(self, uniforms: Tensor, share: float) -> Cotangent:
        probabilities, sums = self._for_draws
        drawn = uniforms[self._owners, self._slots].to(sums)[:, None]
        labels = torch.searchsorted(sums, drawn, right=True).clamp_max(sums.shape[1] - 1)
        # Sum the other classes' probabilities, since 1 − p loses its digits when p is near 1.
        others = sums[:, -1:] - sums.gather(1, labels) + sums.gather(1, (labels - 1).clamp_min(0)) * (labels > 0)
        lengths = (self._scales * share).sqrt()[:, None]
        rows = probabilities * lengths.to(probabilities)
        return self._to_outputs(rows.scatter_(1, labels, (-lengths * others).to(rows)))

    def along(self, change: Tensor) -> float:
        """zᵀ∇²ℓ z summed over the examples, for a `change` z of the logits: z's variance under the probabilities."""
        classes, dtype = self._logits.shape[1], self._scales.dtype
        by_position = (each.detach().movedim(1, -1).reshape(-1, classes) for each in (self._logits, change))
        variances = []
        for logits, changes in zip(*(each.split(max(1, _CACHED // classes)) for each in by_position), strict=True):
            probabilities, changes = logits.softmax(1, dtype), changes.to(dtype, copy=True)
            changes -= (probabilities * changes).sum(1, keepdim=True)
            variances.append(changes.square_().mul_(probabilities).sum(1))
        return float(torch.cat(variances) @ self._scales)


def softmax_root(objective: Objective) -> SoftmaxRoot | None:
    """The closed form, if the loss is linear in one cross-entropy whose logits are linear in the outputs."""
    if len(objective.softmax_terms) != 1:
        return None
    (term,) = objective.softmax_terms
    total, edges = graph.edge_of(objective.total), objective.edges
    if term.logits.ndim < 2 or term.logits.shape[1] < 2 or graph.reaches(total, edges, stop=[term.losses[:2]]):
        return None
    precision = objective.outputs[0].dtype
    (slopes,) = torch.autograd.grad(objective.total, term.losses, create_graph=True)
    if slopes.requires_grad or not (term.applies_softmax or is_normalised(term.logits, 1, precision)):
        return None
    kinds = objective.steps_to(term.logits)
    # log_softmax only shifts the logits, which changes neither the loss nor its root.
    shifted = "LogSoftmaxBackward0" in kinds and is_normalised(term.logits, 1, precision)
    if not kinds - ({"LogSoftmaxBackward0"} if shifted else set()) <= graph.REARRANGING:
        pulled = pull_back(objective, term.logits, torch.zeros_like(term.logits, requires_grad=True), True)
        if any(graph.reaches(graph.edge_of(part), edges) for part in pulled):
            return None
    in_order = kinds <= graph.ORDER_PRESERVING and len(term.logits) % objective.size == 0
    in_order = in_order and all(owners.first for owners in objective.output_owners)
    return SoftmaxRoot(objective, term.logits, slopes * term.target_mass(), in_order)


def likelihood_root(objective: Objective) -> SoftmaxRoot | None:
    """The closed form, if the model's only output is log-probabilities and the loss is linear in them."""
    if len(objective.outputs) != 1 or len(objective.log_probabilities) != 1 or not objective.is_linear:
        return None
    ((values, axis, weights),) = objective.log_probabilities
    in_order = objective.steps_to(values) <= graph.ORDER_PRESERVING and objective.output_owners[0].first
    return SoftmaxRoot(objective, values.movedim(axis, 1), weights, in_order and len(values) % objective.size == 0)
