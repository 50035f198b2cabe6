"""A copy of a model that outlasts a call, so that a curvature operator stays the same while training goes on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from curv import _torch
from curv._budget import Budget
from curv._errors import CurvError
from curv._state.model_state import ModelState, gradients_set_aside
from curv._state.random_state import RandomState
from curv._tree import strided_parts


class ModelSnapshot:
    """Parameters, buffers, submodules, plain attributes (train/eval mode too) and the random state, as they are now.

    `applied` swaps the values into the user's own Parameter objects, because a loss may hold those (an L2 penalty).
    Frozen parameters that would fill over a quarter of the budget are not copied; it is an error if they change.
    """

    def __init__(self, model: nn.Module, device: torch.device, budget: Budget) -> None:
        copy_all = budget.fits(4 * sum(p.nbytes for p in model.parameters()))
        copied = [p for p in model.parameters() if copy_all or p.requires_grad]
        self.nbytes = sum(part.nbytes for tensor in (*copied, *model.buffers()) for part in strided_parts(tensor))
        budget.require(self.nbytes, "A copy of the model", "Freeze the parameters that are not of interest")
        self._values = [(p, p.detach().clone(), p.requires_grad) for p in copied]
        self._watched = [(p, _stamp(p)) for p in model.parameters() if not (copy_all or p.requires_grad)]
        self._modules = nn.ModuleList(model.modules())  # also those that the user later replaces
        self._state = _detached_state(self._modules)
        self._random = RandomState(device)

    @property
    def versions(self) -> list[int]:
        """The parameters' version counters. Once they change, autograd refuses a kept graph."""
        return [_torch.version_of(parameter) for parameter, _, _ in self._values]

    @contextmanager
    def applied(self) -> Iterator[None]:
        if any(_stamp(parameter) != stamp for parameter, stamp in self._watched):
            raise CurvError("A frozen parameter changed after the operator was made. Make a new operator.")
        with ExitStack() as undo:
            undo.enter_context(self._random.replayed())
            # First, since a gradient can only be put back once its parameter has its own type and device again.
            undo.enter_context(gradients_set_aside(parameter for parameter, _, _ in self._values))
            for parameter, value, trainable in self._values:
                undo.callback(_assign, parameter, parameter.data, parameter.requires_grad)
                _assign(parameter, value, trainable)
                if hooks := _torch.gradient_hooks(parameter):  # they would clip or mask second derivatives too
                    undo.callback(hooks.update, dict(hooks))
                    hooks.clear()
            undo.callback(ModelState(self._modules).restore)
            self._state.restore()
            yield


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return _torch.version_of(tensor), tensor.data_ptr()


def _assign(parameter: Tensor, value: Tensor, trainable: bool) -> None:
    parameter.data = value
    parameter.requires_grad_(trainable)


def _detached_state(modules: nn.ModuleList) -> ModelState:
    """A state with its own buffers and its own tables of members, which later changes to the model do not reach."""
    found = ModelState(modules)
    try:
        found.reset_with_cloned_buffers()
        for attributes in map(vars, modules):
            for table in _torch.MEMBER_TABLES:
                if isinstance(attributes[table], dict):  # not in TorchScript
                    attributes[table] = attributes[table].copy()
        return ModelState(modules)
    finally:
        found.restore()
