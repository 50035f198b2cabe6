"""The loss of one batch, as a sum of per-example losses ℓᵢ."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curv._errors import CurvError, InputError, InteractionError
from curv._graph import graph
from curv._graph.cut import Cotangent, Cut, Site, find_owners
from curv._graph.last_operations import ends_nonlinearly
from curv._graph.owners import Owners
from curv._graph.summands import Reduction, reductions_in, summands_of
from curv._rows import coarsest
from curv._torch import shape_of
from curv._workload.log_probabilities import CURVED_IN_LOSS, LogProbabilities, log_probabilities_in
from curv._workload.loss_watcher import SoftmaxTerm, Unreduced

USE_HESSIAN = 'For the true Hessian of any loss, use `curv.curvature(..., kind="hessian")`.'
ON_LABELS = graph.ORDER_PRESERVING | graph.kinds("LogSoftmax", "NllLoss", "NllLoss2D")  # a plain cross-entropy's nodes


class NoGaussNewton(CurvError):
    """The loss has no Gauss-Newton root, for this `cause`. A caller may raise it again with its own `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause

    def __str__(self) -> str:
        return " ".join(self.args).rstrip()


@dataclass(eq=False)
class Objective:
    """The loss of one batch and its graph. It depends only on model outputs that have the examples first."""

    size: int
    value: Tensor  # what the user's loss returned: a scalar, or (n,)
    outputs: list[Tensor]  # those of the model's outputs that the loss depends on
    points: list[GradientEdge]  # the edge at which each output enters the loss
    entered: list[Tensor]  # the tensor at each of those edges; the loss may have overwritten it
    softmax_terms: list[SoftmaxTerm]
    students: list[Tensor]  # the first argument of each `kl_div` whose target takes no gradient
    unreduced: dict[graph.Edge, Unreduced]  # the values behind the means and sums that were recognised
    find_reduction: Callable[["Objective"], str]
    is_data: Callable[[graph.Node], bool]  # whether a node of the loss depends on the batch

    @cached_property
    def reduction(self) -> str:
        """`mean`, `sum` or `none`; or `neither` for a scalar that is no mean or sum over examples."""
        return "none" if self.value.ndim else self.find_reduction(self)

    @cached_property
    def total(self) -> Tensor:
        """Σ ℓᵢ. A loss that is neither a mean nor a sum counts as a mean."""
        return self.value.sum() if self.reduction in ("none", "sum") else self.value * self.size

    @cached_property
    def curved_total(self) -> Tensor:
        """`total`, plus terms of value zero that restore the curvature of a `log_softmax` in the model."""
        return sum((each.curvature_term for each in self.log_probabilities), self.total)

    @cached_property
    def log_probabilities(self) -> list[LogProbabilities]:
        """The log-probabilities that the model returns and the loss uses."""
        each = zip(self.outputs, self.entered, self.edges, strict=True)
        curved = {edge: entered for output, entered, edge in each if ends_nonlinearly(output)}
        if not curved:
            return []
        find = partial(log_probabilities_in, self.total, self.edges, precision=coarsest(o.dtype for o in self.outputs))
        with self.outputs_apart():
            whole = list(find([entered for edge, entered in curved.items() if graph.edge_of(entered) == edge]))
            # The loss may also cut or reshape an output into log-probabilities.
            seen = set().union(*(graph.reaches(graph.edge_of(each.values), self.edges) for each in whole))
            arguments = [*(term.logits for term in self.softmax_terms if not term.applies_softmax), *self.students]
            parts = [
                argument
                for argument in arguments
                if not (self.steps_to(argument) & CURVED_IN_LOSS or graph.reaches(graph.edge_of(argument), seen))
            ]
            return [*whole, *find(parts)]

    @cached_property
    def is_linear(self) -> bool:
        """Whether the loss is linear in the outputs, so that its gradient does not depend on them."""
        return not any(graph.reaches(graph.edge_of(slope), self.edges) for slope in self.gradient(create_graph=True))

    @property
    def mean(self) -> Tensor:
        return self.total / self.size

    @property
    def empty(self) -> bool:
        """Whether all targets are ignored."""
        return len(self.softmax_terms) == 1 and self.softmax_terms[0].empty

    @cached_property
    def _reductions(self) -> list[Reduction]:
        return reductions_in([(graph.edge_of(self.value), torch.ones_like(self.value))], self.size, self.is_data)

    @property
    def reductions(self) -> list[Reduction]:
        """The terms of the loss that depend on the batch."""
        return [reduction for reduction in self._reductions if not reduction.is_penalty]

    @cached_property
    def weight(self) -> float:
        """This batch's weight in an average of batches: the divisor of its mean, such as its token count."""
        if self.reduction != "mean":
            return self.size
        if self.empty:
            return 0
        if len(self.reductions) != 1:  # each may divide by another count, so no one weight is right
            return self.size
        (only,) = self.reductions
        if only.kind == "sum":
            return 1 / only.factor if only.factor else 0
        return only.count if only.kind == "mean" else self.size

    @property
    def splittable(self) -> bool:
        """Whether the weighted losses of parts of the batch are sure to add up to the loss of the whole."""
        return self.reduction != "mean" or len(self.reductions) == 1 or all(r.kind == "mean" for r in self.reductions)

    @property
    def kinds(self) -> tuple[type, ...]:
        """The node types between the outputs and the loss. They change when the loss's code does."""
        return tuple(map(type, graph.walk([graph.edge_of(self.value)], stop=self.edges)))

    @property
    def edges(self) -> list[graph.Edge]:
        return [point[:2] for point in self.points]

    @property
    def has_examples_first(self) -> bool:
        """Whether the shapes of all outputs allow the examples on the first axis."""
        lengths = [(len(output) if output.ndim else 0, output.ndim) for output in self.outputs]
        fits = (length == self.size or (length and rank <= 2 and length % self.size == 0) for length, rank in lengths)
        return bool(lengths) and (self.size == 1 or all(fits))

    @cached_property
    def cut(self) -> Cut:
        """The edges from which each example's gradient is backpropagated: here, the outputs."""
        edges = [get_gradient_edge(output)[:2] for output in self.outputs]
        return Cut(edges, [Owners(self.size)] * len(edges), self.size, self.value.device)

    @property
    def output_owners(self) -> list[Owners]:
        return self.cut.owners

    @property
    def summand_owners(self) -> dict[graph.Edge, Owners]:
        """The example of each element that the loss adds up, by its tensor's edge. Empty if that is not known."""
        edges, first = list(summands_of(self.reductions)), Owners(self.size)
        if any((shape_of(*edge) or (1,))[0] % self.size for edge in edges):
            return {}
        cut = Cut(edges, [first] * len(edges), self.size, self.value.device)
        if not set(map(graph.kind_of, graph.walk(edges, stop=self.edges))) <= ON_LABELS:
            sites = {edge: Site.of_vectors(edge, self.size) for edge in self.edges}
            found = find_owners(cut, cut.random(), sites, dict.fromkeys(sites, first))
            if not all(each.owners and each.owners.first for each in found.values()):
                return {}
        return dict.fromkeys(edges, first)

    @property
    def passes_outputs(self) -> bool:
        """Whether the examples' terms depend on the parameters only through the outputs."""
        return True

    def outputs_by_example(self) -> list[Tensor]:
        """Returns each output, detached, as (examples, elements of one example)."""
        return [owners.flat(output.detach()) for owners, output in zip(self.output_owners, self.outputs, strict=True)]

    def outputs_apart(self) -> AbstractContextManager[None]:
        """Within this, a derivative in one of the `points` holds the other outputs fixed."""
        return nullcontext()

    def steps_to(self, inner: Tensor) -> set[str]:
        """Returns the names of the nodes between the outputs and a tensor inside the loss."""
        return {graph.kind_of(node) for node in graph.walk([graph.edge_of(inner)], stop=self.edges)}

    def gradient(self, create_graph: bool = False) -> list[Tensor]:
        """Returns the gradient of Σ ℓᵢ with respect to each output."""
        with self.outputs_apart():
            return list(torch.autograd.grad(self.total, self.points, retain_graph=True, create_graph=create_graph))

    def cotangent(self) -> Cotangent:
        """Returns the gradient of Σ ℓᵢ at each edge of the `cut`."""
        return self.gradient()

    def penalty_gradients(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the flat gradient that penalties, such as an L2 term, add to each example's, by parameter name."""
        return {}

    def require_separable(self) -> None:
        """Raises if the graph shows that the loss is no sum of one term for each example."""
        if self.reduction == "neither":
            raise InteractionError(
                "The loss is neither a mean nor a sum over examples: on a duplicated batch it neither stays the same "
                f"nor doubles. If it does not couple the examples, return one loss for each. {USE_HESSIAN}"
            )

    def require_outer_loss(self, parameters: Mapping[str, Tensor]) -> None:
        """Raises if the loss has no Gauss-Newton matrix for these parameters."""
        if reached := self.reached_directly(parameters):
            raise NoGaussNewton(
                f"The loss reaches `{reached[0]}` other than through the model's output, as an L2 penalty does, and "
                f"the Gauss-Newton Hessian would miss that. Leave the penalty out, or that parameter with `params`.",
                USE_HESSIAN,
            )
        self.require_separable()

    def reached_directly(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """Returns the parameters that the loss uses other than through the outputs, as an L2 penalty does."""
        return graph.names_in(graph.walk([graph.edge_of(self.value)], stop=self.edges), parameters)


def require_targets(found: object) -> None:
    """Raises unless `found`, a count or weight of the targets, is nonzero."""
    if not found:
        raise InputError("All targets are ignored (by `ignore_index` or a class weight of zero), so there is no loss.")
