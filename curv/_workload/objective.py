"""The loss of one batch, as a sum of per-example losses ℓᵢ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._errors import CurvError, InputError, InteractionError
from curv._torch import saved_by, sequence_number, shape_of
from curv._workload import graph
from curv._workload.loss_watcher import SoftmaxTerm

Cotangent = Sequence[Tensor]  # one tensor for each of an objective's outputs

USE_HESSIAN = 'For the true Hessian of any loss, use `curv.curvature(..., kind="hessian")`.'

_SCALAR_ARITHMETIC = graph.ORDER_PRESERVING | {
    f"{name}Backward{variant}" for name in ("Add", "Sub", "Rsub", "Mul", "Div", "Neg") for variant in (0, 1)
}
_REDUCTION_SUM = 2  # as torch's fused losses record it
_MEANS = {
    f"{name}Backward0"
    for name in (
        "Mean",
        "MseLoss",
        "HuberLoss",
        "SmoothL1Loss",
        "BinaryCrossEntropy",
        "BinaryCrossEntropyWithLogits",
    )
}


def _is_sum(node: graph.Node) -> bool:
    return graph.kind_of(node) == "SumBackward0" or saved_by(node, "reduction") == _REDUCTION_SUM


def _is_mean(node: graph.Node) -> bool:
    return graph.kind_of(node) in _MEANS and not _is_sum(node)


def no_batch_axis(output: Tensor, size: int) -> CurvError:
    return CurvError(
        f"The loss uses a model output of shape {tuple(output.shape)}, whose first axis is not the batch of {size}. "
        f"Return outputs with the examples first. {USE_HESSIAN}"
    )


@dataclass(eq=False)
class Objective:
    size: int
    value: Tensor  # what the user's loss returned: a scalar, or (n,)
    outputs: list[Tensor]  # those of the model's outputs that the loss depends on
    points: list[GradientEdge]  # where they enter the loss
    softmax_terms: list[SoftmaxTerm]
    find_reduction: Callable[["Objective"], str]
    detached: Callable[[], "Objective"] | None  # the loss again, cut off from the model, unless it is inside it
    first_node: int = 0  # the sequence number at which the loss's own graph starts

    @cached_property
    def reduction(self) -> str:
        """`mean`, `sum` or `none`; or `neither` for a scalar that is no mean or sum over examples."""
        return "none" if self.value.ndim else self.find_reduction(self)

    @cached_property
    def total(self) -> Tensor:
        """Σ ℓᵢ. A loss that is neither a mean nor a sum counts as a mean."""
        return self.value.sum() if self.reduction in ("none", "sum") else self.value * self.size

    @property
    def mean(self) -> Tensor:
        return self.total / self.size

    @property
    def empty(self) -> bool:
        """Whether all targets are ignored."""
        return len(self.softmax_terms) == 1 and self.softmax_terms[0].empty

    @cached_property
    def weight(self) -> float:
        """This batch's share when batches are averaged: what its mean divides by, such as its token count."""
        if self.reduction != "mean":
            return self.size
        if self.empty:
            return 0
        (edge, *others) = self._reductions
        if others:  # each may divide by another count, so no one weight is right
            return self.size
        if _is_mean(edge[0]):
            return torch.Size(shape_of(*edge[0].next_functions[0])).numel()
        if _is_sum(edge[0]):
            return 1 / slope if (slope := self._slope(edge)) else 0
        return self.size

    @property
    def splittable(self) -> bool:
        """Whether pieces of the batch, with their weights, are sure to give the loss of the whole."""
        return self.reduction != "mean" or len(self._reductions) == 1 or all(_is_mean(e[0]) for e in self._reductions)

    @cached_property
    def _reductions(self) -> list[graph.Edge]:
        """The operations that turn the outputs into the scalars of which the loss is composed."""
        found: dict[graph.Edge, None] = {}
        pending = [graph.edge_of(self.value)]
        while pending:
            edge = pending.pop()
            if graph.kind_of(edge[0]) in _SCALAR_ARITHMETIC and edge not in self.edges:
                pending += [branch for branch in edge[0].next_functions if graph.reaches(branch, self.edges)]
            else:
                found[edge] = None
        return list(found)

    def _slope(self, edge: graph.Edge) -> float:
        return abs(float(torch.autograd.grad(self.value, GradientEdge(*edge), retain_graph=True)[0]))

    def reduction_in_graph(self) -> str:
        """What the loss's last steps say it is, for one that cannot be tried on a duplicated batch."""
        kinds = set()
        for edge in self._reductions:
            slope = round(1 / self._slope(edge), 3) if _is_sum(edge[0]) and self._slope(edge) else None
            kinds.add("mean" if _is_mean(edge[0]) or slope == self.size else "sum" if slope == 1 else "neither")
        return kinds.pop() if len(kinds) == 1 else "neither"

    @property
    def edges(self) -> list[graph.Edge]:
        return [point[:2] for point in self.points]

    def steps_to(self, term: SoftmaxTerm) -> set[str]:
        """The kinds of operation between the outputs and the term's logits."""
        return {graph.kind_of(node) for node in graph.walk([graph.edge_of(term.logits)], stop=self.edges)}

    def gradient(self, create_graph: bool = False) -> list[Tensor]:
        """∂ℓᵢ/∂output."""
        return list(torch.autograd.grad(self.total, self.points, retain_graph=True, create_graph=create_graph))

    def require_separable(self) -> None:
        """Refuse, as far as that needs no further pass, a loss that is no sum of one term for each example."""
        for output in self.outputs:
            length = len(output) if output.ndim else 0
            if length != self.size and not (length and output.ndim <= 2 and length % self.size == 0):
                raise no_batch_axis(output, self.size)
        if self.reduction == "neither":
            raise InteractionError(
                "The loss is neither a mean nor a sum over examples: on a duplicated batch it neither stays the same "
                f"nor doubles. If it does not couple the examples, return one loss for each. {USE_HESSIAN}"
            )

    def _own_nodes(self) -> list[graph.Node]:
        return list(graph.walk([graph.edge_of(self.value)], stop=self.edges))

    def reached_directly(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """The parameters that the loss depends on other than through the outputs, as in an L2 penalty."""
        reached = set(map(id, graph.leaves(self._own_nodes())))
        return [name for name, parameter in parameters.items() if id(parameter) in reached]

    def direct_gradients(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """∂ℓᵢ/∂parameter with the outputs held fixed, (n, P), where that is not zero."""
        names = self.reached_directly(parameters)
        if not names:
            return {}
        chosen = [parameters[name] for name in names]
        if self.detached is None or any(sequence_number(node) < self.first_node for node in self._own_nodes()):
            raise CurvError(
                f"The loss reaches `{names[0]}` through a tensor that is not among the model's outputs, such as an "
                f"auxiliary loss. Return that tensor, with the examples first, and pass a `loss`. {USE_HESSIAN}"
            )
        alone = self.detached()
        if self.reduction == "none":
            each = [torch.autograd.grad(value, chosen, retain_graph=True) for value in alone.value]
            return {name: torch.stack(rows).reshape(self.size, -1) for name, *rows in zip(names, *each, strict=True)}
        shared = torch.autograd.grad(alone.value, chosen, create_graph=True)
        for name, gradient in zip(names, shared, strict=True):
            if graph.reaches(graph.edge_of(gradient), alone.edges):
                raise CurvError(
                    f"The loss applies `{name}` to the outputs, and returns a scalar. Move that step into the "
                    "model, or return one loss for each example."
                )
        share = 1 if self.reduction == "mean" else 1 / self.size
        return {
            name: (gradient.detach() * share).reshape(1, -1).expand(self.size, -1)
            for name, gradient in zip(names, shared, strict=True)
        }


def require_targets(found: object) -> None:
    if not found:
        raise InputError("All targets are ignored (by `ignore_index` or a class weight of zero), so there is no loss.")
