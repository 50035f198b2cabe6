"""The closed-form Hessian of a loss's softmax terms, for distillation and z-loss over a large vocabulary.

Such a loss has curvature only through log-sum-exps. At one position, with p = softmax(logits / temperature), each
contributes a (diag p − ppᵀ) + b ppᵀ, where a and b are the loss's first and second derivatives in the log-sum-exp.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._capture.roots.root import not_convex, pull_back
from curv._graph import graph
from curv._rows import working_dtype
from curv._torch import backward_of, saved_axes, saved_by
from curv._workload import Objective


@dataclass
class SoftmaxPart:
    """The Hessian of one softmax over the model's output number `output`.

    Its methods take and return that output flattened to (n, -1). `classes_first` says that the output is (n, classes,
    positions) and not (n, positions, classes).
    """

    output: int
    classes_first: bool
    probabilities: Tensor  # (examples, positions, classes)
    slopes: Tensor  # a, (examples, positions, 1)
    curvatures: Tensor  # b

    @property
    def count(self) -> int:
        _, positions, classes = self.probabilities.shape
        return positions * (classes + bool(self.curvatures.any()))

    @property
    def draws(self) -> int:
        return 2 * self.probabilities.shape[1]

    def _flat(self, rows: Tensor) -> Tensor:
        return (rows.mT if self.classes_first else rows).flatten(1)

    def product(self, vectors: Tensor) -> Tensor:
        p = self.probabilities
        vectors = _by_position(vectors, p.shape[2], self.classes_first)
        mean = (p * vectors).sum(2, keepdim=True)
        return self._flat(p * (self.slopes * (vectors - mean) + self.curvatures * mean))

    def exact(self) -> Iterator[Tensor]:
        p = self.probabilities
        for position in range(p.shape[1]):
            here, slope = p[:, position], self.slopes[:, position]
            for label in range(self.count // p.shape[1]):
                rows = torch.zeros_like(p)
                if label < p.shape[2]:
                    length = (slope * here[:, label, None]).sqrt()
                    rows[:, position] = here * length
                    rows[:, position, label] -= length[:, 0]
                else:
                    rows[:, position] = here * self.curvatures[:, position].sqrt()
                yield self._flat(rows)

    def draw(self, uniforms: Tensor) -> Tensor:
        p, lengths = self.probabilities, self.slopes.sqrt()
        for_label, for_sign = uniforms.to(p).unflatten(1, (-1, 2)).split(1, 2)
        labels = torch.searchsorted(p.cumsum(2), for_label.contiguous(), right=True).clamp_max(p.shape[2] - 1)
        along = lengths + (2 * (for_sign < 0.5) - 1) * self.curvatures.sqrt()
        return self._flat((p * along).scatter_add_(2, labels, -lengths))

    def absorb(self, other: "SoftmaxPart") -> bool:
        """Merges `other` into this part if both have the same softmax, and returns whether it did.

        A z-loss's `a` can be negative, so only its sum with the cross-entropy's has a root.
        """
        mine, theirs = self.probabilities, other.probabilities
        if (self.output, mine.shape) != (other.output, theirs.shape):
            return False
        in_mine, in_theirs = (p.any(2, keepdim=True) for p in (mine, theirs))
        if ((mine - theirs).abs() * (in_mine & in_theirs)).sum(2).max() > 1e-4:
            return False
        self.probabilities = mine.where(in_mine, theirs)
        self.slopes, self.curvatures = self.slopes + other.slopes, self.curvatures + other.curvatures
        return True


def softmax_parts(objective: Objective, slack: float) -> list[SoftmaxPart]:
    """Finds the softmax terms in the loss's graph. The caller must verify them against Hessian-vector products."""
    parts: list[SoftmaxPart] = []
    for node in graph.walk([graph.edge_of(objective.curved_total)], stop=objective.edges):
        if graph.kind_of(node) in graph.kinds("LogSoftmax", "Logsumexp") and graph.reaches((node, 0), objective.edges):
            for part in _parts_of(objective, node):
                if not any(earlier.absorb(part) for earlier in parts):
                    parts.append(part)
    for part in parts:
        if min(part.slopes.min(), part.curvatures.min()) < -slack * max(other.slopes.max() for other in parts):
            raise not_convex()
        part.slopes, part.curvatures = part.slopes.clamp_min(0), part.curvatures.clamp_min(0)
    return parts


def _parts_of(objective: Objective, node: graph.Node) -> Iterator[SoftmaxPart]:
    """The parts that a `log_softmax` or `logsumexp` node contributes, one for each output that feeds it."""
    result, axis = GradientEdge(node, 0), saved_axes(node)[0]
    (slopes,) = torch.autograd.grad(objective.curved_total, result, create_graph=True)
    if graph.kind_of(node) == "LogSoftmaxBackward0":
        softmax = saved_by(node, "result").detach().exp()
        weighted = [softmax, softmax * -slopes.detach().sum(axis, keepdim=True), torch.zeros_like(softmax)]
    else:
        curvatures = torch.zeros_like(slopes)
        if graph.reaches(graph.edge_of(slopes), [(node, 0)]):
            (curvatures,) = torch.autograd.grad(slopes.sum(), result, retain_graph=True)
        with torch.no_grad():
            weighted = [backward_of(node, {0: factor})[0] for factor in (torch.ones_like(slopes), slopes, curvatures)]
    classes = weighted[0].shape[axis]
    pulled = [pull_back(objective, GradientEdge(*node.next_functions[0]), each) for each in weighted]
    for index, (output, owners) in enumerate(zip(objective.outputs, objective.output_owners, strict=True)):
        classes_first = output.shape[-1:] != (classes,)
        if pulled[0][index].any() and (output.shape[1:2] == (classes,) or not classes_first):
            flat = (owners.flat(each[index]).to(working_dtype(each[index].dtype)) for each in pulled)
            scaled, slope, curvature = (_by_position(rows, classes, classes_first) for rows in flat)
            # Backpropagation multiplied by 1 / temperature once, and the Hessian needs its square.
            factor = scaled.sum(2, keepdim=True)
            weights = (rows.sum(2, keepdim=True) * factor for rows in (slope, curvature))
            yield SoftmaxPart(index, classes_first, scaled / factor.where(factor != 0, 1), *weights)


def _by_position(rows: Tensor, classes: int, classes_first: bool) -> Tensor:
    """From (n, -1) to (n, positions, classes)."""
    return rows.unflatten(1, (classes, -1)).mT if classes_first else rows.unflatten(1, (-1, classes))
