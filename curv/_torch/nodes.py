"""The nodes of the autograd graph, and the state of its engine."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DDP_OUTPUT_NODE = "_DDPSinkBackward"


def _metadata(node: Any, output: int) -> Any:
    # The Python side of a custom node can outlive the rest. Old versions then crash below, where this raises.
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        _ = node.next_functions
    return node._input_metadata[output]


def shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    """The shape of the tensor that the node's operation produced."""
    return tuple(_metadata(node, output).shape)


def function_of(node: Any) -> type:
    """The `torch.autograd.Function` that a custom node belongs to."""
    return node._forward_cls


def dtype_of(node: Any, output: int = 0) -> torch.dtype:
    return _metadata(node, output).dtype


def backward_of(node: Any, gradients: Mapping[int, Tensor]) -> tuple[Tensor | None, ...]:
    """One node's own derivative, from the gradients of some outputs to its `next_functions`. No hook runs."""
    outputs = enumerate(node._input_metadata)
    found = node(*(gradients[k].to(output.dtype) if k in gradients else None for k, output in outputs))
    return found if isinstance(found, tuple) else (found,)


def is_builtin(node: Any) -> bool:
    """Whether it is one of torch's own derivatives, and no custom Function, extension or compiled graph."""
    is_listed = getattr(torch._C._functions, type(node).__name__, None) is type(node)
    return is_listed or node.name() == "torch::autograd::Identity"  # of forward mode's `make_dual`


def saved_tensor_slots(node: Any) -> Sequence[Any]:
    """A custom node's saved tensors, still packed."""
    return node._raw_saved_tensors


def saved_axes(node: Any) -> list[int]:
    """The axes of its first input that the node's operation runs along. Negative ones are stored unsigned."""
    source = node.next_functions[0]
    axes, rank = getattr(node, "_saved_dim", None), len(shape_of(*source) if source[0] else shape_of(node))
    axes = [axes] if isinstance(axes, int) else axes or ()
    return [(axis - 2**64 if axis >= 2**63 else axis) % max(rank, 1) for axis in axes]


def saved_by(node: Any, argument: str, default: Any = None) -> Any:
    """An argument of the node's operation, such as `dim` or `reduction`."""
    return getattr(node, f"_saved_{argument}", default)


def sequence_number(node: Any = None) -> int:
    """When the node was made; by default, the number that the next one will get."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def in_transform() -> bool:
    """Whether the caller runs under `torch.func`, forward mode, a tracer or a dispatch mode."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def in_custom_function() -> bool:
    """Whether the caller runs inside the `forward` of a `torch.autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def dual(tensor: Tensor, tangent: Tensor, level: int) -> Tensor:
    """`forward_ad.make_dual`, which would first script formulas for some backward kernels, slowly and with warnings."""
    return torch._make_dual(tensor, tangent, level=level)


def without_tangents() -> AbstractContextManager[None]:
    """As `no_grad`, for forward mode."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take the mode off the stack, wherever it lies. False if it is not on it, as while its own handler runs."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)
    return any(other is mode for other in stack)


without_function_modes = torch._C.DisableTorchFunction  # a context, within which no `TorchFunctionMode` sees a call


def awaits_static_graph(ddp_output: Any) -> bool:
    """Whether DDP would take the next backward pass through this node, of any kind, for the one that it records."""
    ddp = ddp_output.ddp_weakref()
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


def function_modes() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()
