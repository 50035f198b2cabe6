"""Giving optimizers temporary parameter groups and state, so that the user's own are never written to."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from curv._tree import map_tensors, tensors_in

_REPLACED = "state", "param_groups"


class OptimizerState:
    """The optimizers' attributes as they are now, and those of any optimizer that they wrap, as Lookahead does."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        for optimizer in self.optimizers:  # the list grows meanwhile
            inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
            self.optimizers += [value for value in dict.fromkeys(inner) if value not in self.optimizers]
        self._saved = [dict(vars(optimizer)) for optimizer in self.optimizers]

    def groups(self) -> list[dict[str, Any]]:
        """The present parameter groups, each once."""
        return list({id(group): group for optimizer in self.optimizers for group in optimizer.param_groups}.values())

    def other_attributes(self) -> list[Any]:
        """All but the groups and the state: hooks, and what a subclass adds."""
        return [value for saved in self._saved for name, value in saved.items() if name not in _REPLACED]

    def tensors(self) -> list[Tensor]:
        """Those of the saved state, such as Adam's moments."""
        states = [list(saved.get("state", {}).values()) for saved in self._saved]
        return list({id(tensor): tensor for tensor in tensors_in(states)}.values())

    @contextmanager
    def restored_afterwards(self, offload: bool) -> Iterator[None]:
        """With `offload`, the saved state is kept on the CPU meanwhile."""
        with ExitStack() as stack:
            for optimizer, saved in zip(self.optimizers, self._saved, strict=True):
                stack.callback(vars(optimizer).update, saved)
                stack.callback(vars(optimizer).clear)
            for tensor in self.tensors() if offload else ():
                stack.callback(_move, tensor, tensor.device)
                _move(tensor, torch.device("cpu"))
            yield

    def reset(self, keep_state: bool) -> None:
        """Give each optimizer a copy of its saved groups, and an empty state or a copy of the saved one.

        What a wrapper shared with the optimizer inside it stays shared."""
        copies: dict[int, Any] = {}
        for optimizer, saved in zip(self.optimizers, self._saved, strict=True):
            vars(optimizer).update(saved)
            if (groups := saved.get("param_groups")) is not None:  # a wrapper may have a property instead
                copied = [copies.setdefault(id(group), _copied_group(group)) for group in groups]
                optimizer.param_groups = copies.setdefault(id(groups), copied)
            if (state := saved.get("state")) is not None:
                if id(state) not in copies:
                    kept = {key: _copied_state(key, value) for key, value in state.items() if keep_state}
                    copies[id(state)] = defaultdict(dict, kept)
                optimizer.state = copies[id(state)]


def _move(tensor: Tensor, device: torch.device) -> None:
    tensor.data = tensor.data.to(device)


def _copied_group(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value if key == "params" else map_tensors(torch.clone, value) for key, value in group.items()}


def _copied_state(parameter: Tensor, state: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(parameter.device if tensor.ndim else tensor.device, copy=True), state)
