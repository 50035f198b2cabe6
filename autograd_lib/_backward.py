"""`backprop_hess`, `backward_hessian` and `backward_jacobian`. None of them changes `.grad`.

Each backpropagates the rows of a square root of the loss's Hessian with respect to the model's output.
"""

from collections.abc import Container
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from autograd_lib._capture import CapturedPasses
from autograd_lib._hooks import TOKEN, ClassicHooks
from autograd_lib._loss import halves
from curv._capture import Call, Root, root_of
from curv._errors import CurvError, InputError, InteractionError
from curv._graph import graph
from curv._state.random_state import draws_undone
from curv._torch import widest_float
from curv._workload import Batch, Cotangent
from curv._workload.grad_mode import differentiable
from curv._workload.loss import OutputLoss

# One loss for each example. The Hessian of neither depends on the targets.
_LOSSES = {
    "CrossEntropy": lambda x, _: F.cross_entropy(x, x.new_zeros(len(x), dtype=torch.long), reduction="none"),
    "LeastSquares": lambda x, _: x.reshape(len(x), -1).square().sum(1) / 2,
}


def _device_of(output: Tensor) -> torch.device:
    if not (isinstance(output, Tensor) and output.requires_grad and output.ndim and output.numel()):
        raise InputError("`output` must be the model's output tensor for a batch, computed with gradients.")
    return output.device


def _root(output: Tensor, loss: str) -> Root:
    """The square root of the named loss's Hessian at `output`."""
    if loss not in _LOSSES:
        raise InputError(f"The loss must be 'CrossEntropy' or 'LeastSquares', not {loss!r}.")
    if loss == "CrossEntropy" and output.ndim != 2:
        raise InputError(
            f"'CrossEntropy' takes logits of shape (examples, classes), not {tuple(output.shape)}. "
            "For a loss at each position, use `curv.analyze`."
        )
    if not output.isfinite().all():
        raise InputError("`output` holds NaN or infinite values.")
    if ClassicHooks.paused:
        raise CurvError("The hooks are paused. Call `enable_hooks()`, and then run the model again.")
    leaf = output.detach().requires_grad_()
    objective = OutputLoss(_LOSSES[loss], widest_float(leaf.device)).objective(leaf, Batch(None, None, len(leaf)))
    return root_of(objective, {})


def _backward(output: Tensor, row: Cotangent, missing_call: str) -> None:
    """Backpropagate `row` from `output` through the hooked layers. `missing_call` is for the error message."""
    nodes = list(graph.walk([graph.edge_of(output)]))
    if "CheckpointFunctionBackward" in map(graph.kind_of, nodes):
        raise CurvError("A reentrant checkpoint hides a part of the graph. Pass it `use_reentrant=False`.")
    if not any(leaf is TOKEN for leaf in graph.leaves(nodes)):
        raise CurvError(f"No hooked layer led to this output. Call `{missing_call}`, and then run the model.")
    try:
        torch.autograd.grad(output, TOKEN, row[0].to(output.dtype), retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            raise CurvError("A weight or an input has changed. Call this before `optimizer.step()`.") from error
        if "a second time" not in str(error):
            raise
        raise CurvError("The graph is already freed. Use `loss.backward(retain_graph=True)`.") from None


def _require_separate_rows(output: Tensor, capture: CapturedPasses, calls: Container[Call]) -> None:
    """Raise if a row of `output` depends on several examples.

    It backpropagates from two complementary halves of the rows. No example may get a gradient from both.
    """

    def reached(mask: Tensor) -> Tensor:
        with ExitStack() as stack:
            records = {each: stack.enter_context(each.root_pass()) for each in CapturedPasses.installed()}[capture]
            _backward(output, [torch.randn_like(output) * mask], "add_hooks(model)")
        parts = [part for call, _, part in records if call in calls and len(part) == len(output)]
        return torch.stack([mask.flatten() & False, *(part.reshape(len(part), -1).any(1) for part in parts)]).any(0)

    with draws_undone(output.device):
        if any((reached(mask) & reached(~mask)).any() for mask in halves(output)):
            raise InteractionError(
                "A row of `output` depends on several examples, so none has a Hessian of its own. Pass the model's "
                'output as it is, or use `curv.curvature` with kind="hessian".'
            )


def backprop_hess(output: Tensor, hess_type: str) -> None:
    """Capture the curvature of `"CrossEntropy"` or `"LeastSquares"` (½‖output − target‖²) at this output.

    It replaces what an earlier call captured.
    """
    with differentiable(_device_of(output)):
        root, captures = _root(output, hess_type), CapturedPasses.installed()
        passes = []
        for row in root.exact():
            with ExitStack() as stack:
                passes.append([stack.enter_context(capture.root_pass()) for capture in captures])
                _backward(output, row, "add_hooks(model)")
    for capture, *records in zip(captures, *passes, strict=True):
        if records[0]:
            if capture.latest and capture.latest.examples != len(output):
                raise InputError(f"`output` must have the {capture.latest.examples} examples on its first axis.")
            if capture.latest and not capture.latest.is_output(graph.edge_of(output)):
                _require_separate_rows(output, capture, capture.latest.calls)
            capture.root_passes, capture.expand = records, root.per_position


def backward_hessian(
    output: Tensor, loss: str = "CrossEntropy", stochastic: bool = False, retain_graph: bool = True
) -> None:
    """Run one backward pass for each vector v, where Σ vvᵀ is the loss's Hessian in an example's output.

    The backprops are not divided by the number of examples. With `stochastic`, there is one pass, whose vvᵀ
    is that Hessian in expectation; it draws from torch's global generator. The graph is always retained.
    """
    with differentiable(_device_of(output)):
        root = _root(output, loss)
        for row in root.sampled(1, int(torch.randint(2**62, ()))) if stochastic else root.exact():
            _backward(output, row, "register(model)")


def backward_jacobian(output: Tensor, retain_graph: bool = True) -> None:
    """Run one backward pass for each of an example's outputs, starting from that row of the identity matrix."""
    backward_hessian(output, "LeastSquares")
