"""Finding out whether a backward pass sends activations' gradients to other ranks."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction

from curv._torch.compiler import skipped_by_compiler
from curv._torch.nodes import function_of, is_builtin
from curv._torch.patches import replaced

_METHODS = "allreduce", "allgather", "all_gather", "reduce", "alltoall", "all_to_all", "broadcast", "gather", "scatter"
_POINT_TO_POINT = "send", "recv"
# FSDP moves only parameters and their gradients. SyncBatchNorm's statistics hardly depend on any one rank.
_HARMLESS_CALLERS = "torch.distributed.fsdp", "torch.distributed._composable.fsdp", "torch.nn.modules._functions"
_NATIVE_FUNCTIONS = "torch._functorch", "torch._library"  # the modules of compiled graphs and of custom operators


class CollectiveRecorder:
    """Within `recording`, `node_name` becomes that of a node whose backward, or hook, communicates.

    The nodes that write `.grad` do not count: that is where data parallelism averages."""

    def __init__(self) -> None:
        self.node_name = ""
        self._python_calls = 0
        self._before = 0, 0

    @contextmanager
    def recording(self, nodes: Iterable[Any]) -> Iterator[None]:
        group = dist.ProcessGroup
        names = [name for name in vars(group) if name.lstrip("_").startswith(_METHODS + _POINT_TO_POINT)]
        with ExitStack() as hooks:
            hooks.enter_context(replaced((group, name, self._noting(getattr(group, name))) for name in names))
            for node in filter(_runs_native_code, nodes):  # their collectives bypass Python, but are counted
                hooks.enter_context(node.register_prehook(self._before_node))
                hooks.enter_context(node.register_hook(partial(self._after_node, node.name())))
            yield

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @skipped_by_compiler
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._python_calls += 1
            node = torch._C._current_autograd_node()
            if node is not None and type(node).__name__ != "AccumulateGrad":
                callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
                if not any(caller.startswith(_HARMLESS_CALLERS) for caller in callers):
                    self.node_name = node.name()
            return method(*args, **kwargs)

        return noted

    def _before_node(self, *_: Any) -> None:
        self._before = self._python_calls, _collectives_so_far()

    def _after_node(self, name: str, *_: Any) -> None:
        if self._python_calls == self._before[0] and _collectives_so_far() != self._before[1]:
            self.node_name = name


def _runs_native_code(node: Any) -> bool:
    if isinstance(node, BackwardCFunction):
        function = function_of(node)
        return function.__module__.startswith(_NATIVE_FUNCTIONS) or function.__name__.startswith("GeneratedBackward")
    return not is_builtin(node)


def _collectives_so_far() -> int:
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
