"""The loss of a training step. Its graph shows which tensors are the outputs, and where the examples lie."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._errors import CurvError, InteractionError
from curv._graph import graph
from curv._graph.cut import Cotangent, Cut, Site, find_owners
from curv._graph.grouping import Guess, agrees_with, anchors_of, groupings, has_one_summand_each, source_groupings
from curv._graph.owners import Owners
from curv._graph.summands import learned_weights, summands_of
from curv._rows import working_dtype
from curv._workload.gates import Gates
from curv._workload.objective import ON_LABELS, USE_HESSIAN, Objective


@dataclass(eq=False)
class StepObjective(Objective):
    """An objective whose outputs are the last `gates` before the loss. `guesses` are the layouts to try."""

    gates: Gates
    parameters: Mapping[str, Tensor]
    guesses: Sequence[Guess]
    sources: tuple[int, ...]  # as the batch has them

    @cached_property
    def _summands(self) -> dict[graph.Edge, Tensor]:
        return summands_of(self.reductions)

    @cached_property
    def _grouping(self) -> tuple[Cut, list[Owners]]:
        """Assigns the summands to examples. Returns the cut at the summands, and the owners of each output."""
        summands, size, device = list(self._summands), self.size, self.value.device
        if not summands:
            raise CurvError(f"The loss does not depend on the batch, so no example has a part in it. {USE_HESSIAN}")
        is_uneven = self.sources or has_one_summand_each(summands, size)  # then an axis is as long only by chance
        anchors = set() if is_uneven else anchors_of(summands, self.gates.names, size)
        sites = {edge: Site.of_vectors(edge, size) for edge in (*self.edges, *anchors)}
        candidates: Iterator[tuple[Guess | None, Cut]] = groupings(summands, anchors, size, device, self.guesses)
        if self.sources:
            candidates = ((None, cut) for cut in source_groupings(summands, self.gates.names, self.sources, device))
        for guess, cut in candidates:
            if size == 1 or not sites or (guess == (0, "in order") and self._is_plain_cross_entropy(sites)):
                return cut, [Owners(size)] * len(self.edges)
            found = find_owners(cut, cut.random(), sites, dict.fromkeys(sites, Owners(size)))
            owners = {edge: each.owners for edge, each in found.items() if each.owners}
            if len(owners) == len(sites) and agrees_with(anchors, owners):
                return cut, [owners[edge] for edge in self.edges]
        raise InteractionError(
            f"The loss couples the examples, or is no sum of terms that each come from one of the {size}, as in "
            "contrastive, Dice and root-mean-square losses. Compute it for each example apart, and take "
            f"the mean last. {USE_HESSIAN}"
        )

    def _is_plain_cross_entropy(self, sites: Collection[graph.Edge]) -> bool:
        """Whether the loss is one cross-entropy of one batch-first output.

        Such a loss needs no test of its grouping, which would be slow with a large vocabulary."""
        if not (len(self.softmax_terms) == len(self.edges) == len(sites) == 1):
            return False
        (term,), (output,) = self.softmax_terms, self.outputs
        if list(self._summands) != [term.losses[:2]] or term.logits.ndim < 2 or output.shape[:1] != (self.size,):
            return False
        kinds = set(map(graph.kind_of, graph.walk(self._summands, stop=self.edges)))
        return kinds <= ON_LABELS and self.steps_to(term.logits) <= graph.ORDER_PRESERVING

    @cached_property
    def passes_outputs(self) -> bool:
        return bool(self.edges) and not graph.names_in(graph.walk(self._summands, stop=self.edges), self.parameters)

    @cached_property
    def cut(self) -> Cut:
        at_summands, owners = self._grouping
        edges = [node.next_functions[0] for node, _ in self.edges]
        return Cut(edges, owners, self.size, self.value.device) if self.passes_outputs else at_summands

    @property
    def output_owners(self) -> list[Owners]:
        return self._grouping[1]

    @property
    def summand_owners(self) -> dict[graph.Edge, Owners]:
        cut = self._grouping[0]
        return dict(zip(cut.edges, cut.owners, strict=True))

    def outputs_apart(self) -> AbstractContextManager[None]:
        return self.gates.closed()

    def cotangent(self) -> Cotangent:
        if not self.passes_outputs:
            return [part * (self.size if self.reduction == "mean" else 1) for part in self._summands.values()]
        # The outputs keep their type, and a tiny loss's gradient would underflow in float16.
        half = any(output.dtype == torch.float16 for output in self.outputs)
        scale = 2.0 ** -min(0, math.frexp(float(self.total.detach()))[1]) if half else 1
        with self.outputs_apart():
            parts = torch.autograd.grad(self.total * scale, self.points, retain_graph=True)
        return [part.to(working_dtype(part.dtype)) / scale for part in parts] if half else parts

    def penalty_gradients(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        penalties = [reduction for reduction in self._reductions if reduction.is_penalty]
        names = graph.names_in(graph.walk(penalty.edge for penalty in penalties), parameters)
        if not names:
            return {}
        share = 1 if self.reduction == "mean" else 1 / self.size
        roots, slopes = [GradientEdge(*p.edge) for p in penalties], [p.slope * share for p in penalties]
        found = torch.autograd.grad(roots, [parameters[name] for name in names], slopes, retain_graph=True)
        return {name: gradient.flatten() for name, gradient in zip(names, found, strict=True)}

    def require_separable(self) -> None:
        super().require_separable()
        if weights := learned_weights(self._reductions, self.parameters):
            raise CurvError(
                f"`{weights[0]}` scales a loss that is already averaged, which hides each example's part in its "
                "gradient. Apply it to each example's loss before the mean, or leave it out with `params`."
            )
        _ = self.cut

    def require_no_shared_output(self) -> None:
        """Raises if a position of some module's output affects the losses of several examples."""
        cut, used = self._grouping[0], set(graph.walk(self._summands))
        sites = {edge: Site.of_vectors(edge, self.size) for edge in self.gates.names if edge[0] in used}
        found = find_owners(cut, cut.random(), sites, dict.fromkeys(sites, Owners(self.size))) if sites else {}
        if shared := [edge for edge, each in found.items() if each.owners is None]:
            raise InteractionError(
                f"The examples interact after {self.gates.names[shared[-1]]}: a part of its output reaches the "
                f"losses of several, so per-example gradients are undefined. {USE_HESSIAN}"
            )
