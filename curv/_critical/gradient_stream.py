"""Accumulates per-example gradients into `simple` and `noise`, for each parameter and for all together."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from curv._critical.variance_ratio import (
    GROUPS,
    GradientOrder,
    ParameterSums,
    ProjectedSums,
    renumbered,
    variance_ratio,
)
from curv._rows import DenseTerm, Rows
from curv._stats.estimate import Estimate
from curv._stats.order import OrderTest

_PROJECTED_EXAMPLES = 256  # few enough that their projections stay in the cache
_DENSE_NUMBERS = 2**22  # of gradients formed at once, where a preconditioner breaks their factored form


class GradientStream:
    """`roots` holds each parameter's rows of V, from the first examples; it is empty if `noise` is not wanted.
    `scales` holds D^-½, flat, for a preconditioned optimizer. `first` is this stream's first example's index,
    as far as it falls among those of V."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        roots: Mapping[str, Rows],
        scales: Mapping[str, Tensor],
        sketched: Collection[str],
        seed: int,
        first: int,
    ) -> None:
        self._roots, self._scales, self._first = roots, scales, first
        self.examples = 0
        self._gradients = ParameterSums(parameters, sketched, seed)
        self._device = device = self._gradients.device
        self.root_examples = max((rows.examples for rows in roots.values()), default=0)
        stacks = max((rows.stacks for rows in roots.values()), default=0)
        self._root_groups = (torch.arange(self.root_examples, device=device) % GROUPS).repeat(stacks)
        self._projected = {name: ProjectedSums(self._root_groups) for name in roots}
        self._projected_total = ProjectedSums(self._root_groups)
        self.order = OrderTest(len(self._root_groups), device) if roots else GradientOrder(parameters, device)

    def add(self, gradients: Mapping[str, Rows]) -> None:
        size = next(iter(gradients.values())).examples
        # V's own examples are left out of z = V g, which would else be biased upwards.
        skipped = min(size, max(0, self.root_examples - self._first - self.examples))
        used = {name: rows for name, rows in gradients.items() if rows.terms}
        for name, rows in used.items():
            self._add_gradients(name, rows.in_float64())
        if isinstance(self.order, GradientOrder):
            rows = gradients[self.order.name]
            self.order.add(rows.matvec(self.order.directions.to(rows.device)).to(self._device))
        for start in range(skipped, size, _PROJECTED_EXAMPLES) if self._roots else ():
            stop = min(size, start + _PROJECTED_EXAMPLES)
            groups = (self.examples + torch.arange(start, stop, device=self._device)) % GROUPS
            total = groups.new_zeros(len(groups), len(self._root_groups), dtype=torch.float64)
            for name, rows in used.items():
                projections = self._project(name, rows.take(examples=slice(start, stop))).to(self._device).double()
                total += projections
                self._projected[name].add(groups, projections)
            self._projected_total.add(groups, total)
            self.order.add(total)
        self.examples += size

    def _add_gradients(self, name: str, rows: Rows) -> None:
        scale = self._scales[name].to(self._device) if self._scales else None
        norms = rows.sq_norms() if scale is None else torch.empty(0, device=self._device)
        for start in range(min(GROUPS, rows.examples)):
            members = rows.take(examples=slice(start, None, GROUPS))
            vector = members.rmatvec(torch.ones(len(members), device=rows.device))
            if scale is None:
                squares = norms[start::GROUPS].sum()
            else:
                vector, squares = vector * scale, (members.column_sq_sums() * scale * scale).sum()
            self._gradients[name].add((self.examples + start) % GROUPS, vector, squares)

    def _project(self, name: str, rows: Rows) -> Tensor:
        """V g for each example, as (examples, rows of V). With a preconditioner, (V D^-½)(D^-½ g)."""
        root = self._roots[name]
        if name not in self._scales:
            return rows.gram(root)
        parts = []
        # Forming V's rows is shared by a chunk's examples, so let a chunk be as large as V itself.
        step = max(1, max(_DENSE_NUMBERS, root.nbytes // 32) // rows.size)
        for start in range(0, rows.examples, step):
            chunk = rows.take(examples=slice(start, start + step))
            steps = chunk.dense() * self._scales[name].square()
            if root.factored and root.factored.positions == 1:
                parts.append(root.matvec(steps.T).T)
            else:
                parts.append(replace(chunk, terms=(DenseTerm(steps[None, :, :, None]),)).gram(root))
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()

    def shifted(self, offset: int) -> list[Tensor]:
        """All sums, to add over ranks, with the groups renumbered as if `offset` examples had come first."""
        projected = [renumbered(sums.by_group, offset) for sums in (*self._projected.values(), self._projected_total)]
        return [*self._gradients.shifted(offset), *projected, self.order.sums]

    def simple(self, examples: int, dataset_size: int | None) -> tuple[Estimate, dict[str, Estimate]]:
        """tr Σ / ‖∇L‖², of all parameters together and of each."""
        return self._gradients.ratios(_counts(examples), dataset_size)

    def noise(self, examples: int, dataset_size: int | None) -> tuple[Estimate, dict[str, Estimate]]:
        """tr(HΣ) / ∇LᵀH∇L, with the whole H and with each parameter's own block of it."""
        root_counts = _counts(self.root_examples)

        def ratio(sums: ProjectedSums) -> Estimate:
            return variance_ratio(sums.moments(), _counts(examples) - root_counts, dataset_size, root_counts)

        return ratio(self._projected_total), {name: ratio(sums) for name, sums in self._projected.items()}


def _counts(examples: int) -> Tensor:
    return (examples + GROUPS - 1 - torch.arange(GROUPS, device="cpu")) // GROUPS
