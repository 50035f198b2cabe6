"""Parameters that get gradients, but that no optimizer holds and nothing changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from curv._graph.affine import PRODUCTS
from curv._graph.graph import kind_of
from curv._logs.model_tags import UNTRAINED
from curv._logs.tags import layer_of
from curv._record.backward import WalkedGraph
from curv._record.discovery import find_model, named_modules
from curv._record.readers.base import ReaderContext, Tags
from curv._record.readers.first_pass import FirstPassReader, in_rows
from curv._record.step import RecordedStep
from curv._record.tensors import sample
from curv._record.transfers import Numbers
from curv._torch import own_parameters, shape_of, version_of

_SAMPLE, _FEWEST_DRAWS = 4096, 200
_INITIAL_WRITES = 3  # a tensor that was written to more often has been trained
_KURTOSES = (1.8, 1.2), (3.0, 4.9)  # of the uniform and the normal distribution, with √n times the standard error
_MOST_SEARCHES, _MOST_STEPS = 3, 12


@dataclass
class _Outsider:
    """A parameter outside the optimizers."""

    name: str
    size: int
    version: int
    is_registered: bool  # in the model, so that `model.parameters()` has it
    is_late: bool  # whether it had no gradient at first
    is_initial: bool | None = None  # whether its values are still random or constant; None if it is too small to tell
    fingerprint: float | None = None
    has_changed: bool = False


class UntrainedReader(FirstPassReader):
    subject = "the parameters outside the optimizer"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._outsiders: dict[int, _Outsider] = {}
        self._places: dict[int, tuple[str, bool]] = {}  # names by id, and whether they are registered
        self._searches = self._unused = 0
        self._has_master_weights = False
        self._facts: dict[str, Any] = {}
        self._steps: list[int] = []  # the first few of the readings in a row that found such parameters

    def read(self, step: RecordedStep) -> Tags | None:
        trained = self.context.trained
        if trained.is_sharded or self._has_master_weights or not trained.optimizer_name:
            return None
        graph = step.passes[-1].backward.graph
        held = set(map(id, _parameters(self.context.all_optimizers())))
        outside = {key: leaf for key, leaf in graph.leaves.items() if key not in held and leaf.grad is not None}
        if any(self._needs_name(key, leaf) for key, leaf in outside.items()) and self._searches < _MOST_SEARCHES:
            self._search(graph, list(outside.values()))
        named = {key: outside[key] for key in self._places if key in outside}  # in the model's order
        outside = named | {key: leaf for key, leaf in outside.items() if isinstance(leaf, nn.Parameter)}
        self._outsiders = {key: self._outsiders.get(key) or self._new(leaf) for key, leaf in outside.items()}
        watched, moments = [], []
        for key, each in self._outsiders.items():
            each.has_changed |= version_of(outside[key]) != each.version
            if not each.has_changed and each.size:
                watched.append(each)
                moments += _moments(outside[key])
        return partial(self._describe, self.context.step_number(), watched, self.transfer(moments), len(outside))

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        """An optimizer that no pass reaches holds master weights if it is given gradients, or else a stale copy."""
        if optimizer and not self.context.trained.is_direct:
            self._has_master_weights |= any(value.grad is not None for value in _parameters([optimizer]))

    def _needs_name(self, key: int, leaf: Tensor) -> bool:
        return key not in self._places and (isinstance(leaf, nn.Parameter) or not self.readings)

    def _search(self, graph: WalkedGraph, outside: list[Tensor]) -> None:
        """Names the parameters, and counts the optimizer's that belong to no module in use."""
        self._searches += 1
        own = _parameters(self.context.trained.optimizers())
        parameters = [leaf for leaf in outside if isinstance(leaf, nn.Parameter)]
        active = [value for value in own if value.grad is not None]
        model = find_model(active or parameters or own)
        self._places = {key: (place.name, True) for key, place in model.places.items()}
        rows = {shape_of(node)[:1] for node in graph.nodes if kind_of(node) in PRODUCTS}
        for name, value in _unregistered(model.module):
            is_input = not isinstance(value, nn.Parameter) and value.ndim > 1 and value.shape[:1] in rows
            if not is_input:  # a network may be differentiated by its inputs, as in physics
                self._places.setdefault(id(value), (name, False))
        if others := [leaf for leaf in parameters if id(leaf) not in self._places]:
            other = find_model(others)
            prefix = "" if other.is_container else f"{other.name}."
            for key, place in other.places.items():
                is_loose = other.is_container and place.owner is other.module
                self._places.setdefault(
                    key, (_name_by_shape(place.parameter) if is_loose else prefix + place.name, False)
                )
        self._unused = sum(each.requires_grad and each.grad is None and id(each) not in self._places for each in own)

    def _new(self, leaf: Tensor) -> _Outsider:
        name, is_registered = self._places.get(id(leaf), (_name_by_shape(leaf), False))
        return _Outsider(name, leaf.numel(), version_of(leaf), is_registered, self.readings > 0)

    def _describe(self, step: int, watched: list[_Outsider], numbers: Numbers, outside: int) -> dict[str, float]:
        for each, (mean, variance, fourth) in zip(watched, in_rows(numbers, 3), strict=True):
            if each.fingerprint is None:
                each.fingerprint, each.is_initial = mean + variance, _is_initial(each, variance, fourth)
            each.has_changed |= each.fingerprint != mean + variance
        still = [each for each in watched if not each.has_changed]
        if self._has_master_weights or (len(still) < outside and not self.context.trained.is_direct):
            still = []
        told = [each.is_initial for each in still if each.is_initial is not None]
        facts = {
            "layers": list(dict.fromkeys(layer_of(each.name) for each in still)),
            "size": sum(each.size for each in still),
            "is_initial": 3 * sum(told) >= 2 * len(told),
            "is_registered": all(each.is_registered for each in still),
            "is_late": all(each.is_late for each in still),
            "unused": self._unused,
            "source": self.context.trained.source,
        }
        self._steps = [*self._steps, step][:_MOST_STEPS] if still else []
        if (facts := facts | {"steps": self._steps}) != self._facts:
            self._facts = facts
            self.context.describe(UNTRAINED, facts)
        return {}


def _parameters(optimizers: list[Optimizer]) -> list[Tensor]:
    return [value for each in optimizers for group in each.param_groups for value in group["params"]]


def _name_by_shape(parameter: Tensor) -> str:
    return f"Parameter{list(parameter.shape)}"


def _moments(tensor: Tensor) -> list[Tensor]:
    """The mean, and the second and fourth moments about it, of a sample."""
    values = sample(tensor, _SAMPLE).float()
    squares = (values - (mean := values.mean())).square()
    return [mean, squares.mean(), squares.square().mean()]


def _is_initial(parameter: _Outsider, variance: float, fourth: float) -> bool | None:
    """Training gives a tensor heavier tails than the distribution from which it was drawn."""
    if parameter.version > _INITIAL_WRITES:
        return False
    if variance < 1e-12:
        return True
    if (count := min(parameter.size, _SAMPLE)) < _FEWEST_DRAWS:
        return None
    return any(abs(fourth / variance**2 - usual) < 3 * error / math.sqrt(count) for usual, error in _KURTOSES)


def _unregistered(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that the model's modules keep as plain attributes, or in a list, tuple or dict."""
    for prefix, module in named_modules(model):
        for key, value in list(vars(module).items()):
            if key in ("_parameters", "_modules", "_buffers"):
                continue
            items = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()
            for name, member in [(key, value), *((f"{key}[{index!r}]", each) for index, each in items)]:
                if issubclass(type(member), Tensor):
                    yield prefix + name, member
                elif issubclass(type(member), nn.Module):
                    for inner_prefix, inner in named_modules(member):
                        for inner_key, each in own_parameters(inner).items():
                            if each is not None:
                                yield f"{prefix}{name}.{inner_prefix}{inner_key}", each
