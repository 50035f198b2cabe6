"""Checks that the backward of a custom autograd Function has the right derivative, as the true Hessian needs.

One that uses a slope saved by its forward looks linear to autograd, and leaves the Hessian symmetric but wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._graph import graph
from curv._rows import is_half, working_dtype
from curv._rows.norms import sq_norm
from curv._torch import dtype_of, shape_of
from curv._workload import Objective

# Steps are relative to each parameter's size, and errors to the change of the backward's result.
_STEP, _FINE_STEP, _STEP_IN_HALF = 0.01, 0.0005, 0.04
_ERROR, _FINE_ERROR, _ERROR_IN_HALF = 0.1, 0.02, 0.25


def with_wrong_derivative(
    evaluate: Callable[[], Objective], parameters: Sequence[Tensor], precision: torch.dtype
) -> str | None:
    """Returns the name of a custom Function whose backward has a wrong derivative, or None.

    It compares autograd's derivative with a finite difference. A piecewise constant slope, such as a ReLU's, passes.
    `evaluate` must draw the same random numbers each time."""
    if is_half(precision):
        errors = _errors(evaluate, parameters, _STEP_IN_HALF)
        return next((name for name, error in errors if error > _ERROR_IN_HALF), None)
    suspects = {name: error for name, error in _errors(evaluate, parameters, _STEP) if error > _FINE_ERROR}
    # The error of a finite difference shrinks with its step, and that of a wrong derivative stays.
    finer = dict(_errors(evaluate, parameters, _FINE_STEP)) if suspects else {}
    wrong = (name for name in suspects if (finer[name] > _FINE_ERROR if name in finer else suspects[name] > _ERROR))
    return next(wrong, None)


def _errors(
    evaluate: Callable[[], Objective], parameters: Sequence[Tensor], step: float
) -> Iterator[tuple[str, float]]:
    """For each Function whose backward changes smoothly, the relative error of the change that its graph predicts."""
    generator = torch.Generator("cpu").manual_seed(0)
    moves = [_random_like(p.shape, generator).to(p) * step * p.detach().square().mean().sqrt() for p in parameters]
    ends = []
    for sign in (1, -1):
        with _moved(parameters, moves, sign):
            ends.append(dict(_backward_results(evaluate(), create_graph=False)))
    for name, middle in _backward_results(evaluate(), create_graph=True):
        after, before = (end.get(name) for end in ends)
        if after is None or before is None or not after.shape == before.shape == middle.shape:
            continue
        change = (after - before) / 2
        smooth = change * ((after + before - 2 * middle.detach()).abs() < change.abs())
        if not 2 * (actual := float(sq_norm(smooth))) > float(sq_norm(change)):
            continue
        predicted = 0.0
        if middle.requires_grad:
            scale = float(smooth.abs().max())  # half precision would lose small numbers
            slopes = torch.autograd.grad(middle, parameters, smooth / scale, retain_graph=True, materialize_grads=True)
            pairs = zip(slopes, moves, strict=True)
            predicted = scale * sum(float((slope.to_dense().to(change.dtype) * move).sum()) for slope, move in pairs)
        yield name, abs(predicted - actual) / actual


def _random_like(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")


@contextmanager
def _moved(parameters: Sequence[Tensor], moves: Sequence[Tensor], sign: int) -> Iterator[None]:
    with ExitStack() as undo:
        for parameter, move in zip(parameters, moves, strict=True):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data + sign * move
        yield


def _backward_results(objective: Objective, create_graph: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields, for one node of each custom Function, its name and its flat result for a fixed random gradient."""
    nodes = {
        graph.kind_of(node): node for node in graph.walk([graph.edge_of(objective.value)]) if graph.is_foreign(node)
    }
    for name, node in nodes.items():
        seed = _random_like(shape_of(node), torch.Generator("cpu").manual_seed(0))
        if not dtype_of(node).is_floating_point:
            continue
        inputs = [GradientEdge(*edge) for edge in dict.fromkeys(node.next_functions) if edge[0]]
        seed = seed.to(objective.value.device, dtype_of(node))
        found = torch.autograd.grad(GradientEdge(node, 0), inputs, seed, True, create_graph, allow_unused=True)
        if parts := [part.to_dense().flatten().to(working_dtype(part.dtype)) for part in found if part is not None]:
            yield name, torch.cat(parts)
