"""Finds the sources of a batch: groups of examples with different counts, such as 48 labelled and 16 unlabelled."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from curv._graph import graph
from curv._graph.summands import Reduction
from curv._torch import shape_of
from curv._tree import tensors_in
from curv._workload.step_objective import StepObjective

_CONCATENATING = torch.cat, torch.concat, torch.concatenate, torch.vstack


class SourceFinder(TorchFunctionMode):
    """Within `with`, tracks each tensor's origins: the numbers of the batch's tensors that it is computed from."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._origins: Any = WeakIdKeyDictionary()
        self._node_origins: dict[graph.Node, set[int]] = {}
        self.concatenated: list[int] = []
        """The lengths of the batch's tensors that were joined along their first axis."""
        self._joined_parts: list[int] = []  # the same lengths, with repeats
        tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim]
        self._lengths = list(map(len, tensors))
        for number, tensor in enumerate(tensors):
            self._origins[tensor] = {number}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = tensors_in((args, kwargs or {}))
        origins = set().union(*map(self._origins_of, inputs))
        for output in tensors_in(args[:1] if func is Tensor.__setitem__ else [result]):
            self._origins[output] = origins
            if output.grad_fn:
                self._node_origins[output.grad_fn] = origins
        if func in _CONCATENATING and all(
            part.ndim and self._lengths_of(self._origins_of(part)) == {len(part)} for part in inputs
        ):
            lengths = list(dict.fromkeys(map(len, inputs)))
            if len(lengths) > len(self.concatenated):
                self.concatenated, self._joined_parts = lengths, list(map(len, inputs))
        return result

    def _lengths_of(self, origins: set[int]) -> set[int]:
        return {self._lengths[number] for number in origins}

    def _origins_of(self, tensor: Tensor) -> set[int]:
        """Returns a tensor's origins. Those of a custom Function's result are found through the graph."""
        return self._origins[tensor] if tensor in self._origins else self._origins_behind([graph.edge_of(tensor)])

    def sources(self, objective: StepObjective) -> tuple[int, ...]:
        """Returns each source's length, in the order of the examples, or nothing if there is only one source.

        Sources are either concatenated, or go through the model separately, each to its own term of the loss."""
        counts = [_first_length(reduction) for reduction in objective.reductions]
        joined = self.concatenated
        if len(joined) > 1 and (
            any(count % sum(joined) == 0 for count in counts)
            or (len(set(counts)) > 1 and all(any(count % length == 0 for count in counts) for length in joined))
        ):
            return tuple(joined)
        origins = [self._model_origins(objective, reduction) for reduction in objective.reductions]
        shared = set.intersection(*origins) if origins else set()  # such as a table that every source uses
        found = set()
        for lengths, count in zip(origins, counts, strict=True):
            if len(own := lengths - shared) == 1 and (count > 1 or own == {1}):
                found |= own
        # A term may join two sources, as MMD does. One with a value for each example only uses further inputs.
        is_per_example = any(all(count % length == 0 for count in counts) for length in shared if length > 1)
        if len(found) < 2 and not is_per_example and any(lengths != shared for lengths in origins):
            found = self._lengths_through_one_module(objective)
        return tuple(length for length in dict.fromkeys(self._lengths) if length in found) if len(found) > 1 else ()

    def has_equal_sources(self, objective: StepObjective, sources: tuple[int, ...]) -> bool:
        """Whether two sources of one length, beside one of another, each have their own losses."""
        parts, losses = self._joined_parts, sum(map(_first_length, objective.reductions))
        if 1 < len(set(parts)) < len(parts) and losses and losses % sum(parts) == 0:
            return True
        used = [self._origins_behind([reduction.edge]) for reduction in objective.reductions]
        for length in sources:
            groups: list[set[int]] = []  # the tensors of this length that loss terms link together
            for origins in used:
                if own := {number for number in origins if self._lengths[number] == length}:
                    linked = own.union(*(group for group in groups if group & own))
                    groups = [*(group for group in groups if not group & own), linked]
            if len(groups) > 1:
                return True
        return False

    def _lengths_through_one_module(self, objective: StepObjective) -> set[int]:
        """Returns the largest set of lengths on which a single module is called separately."""
        by_module: dict[str, set[int]] = defaultdict(set)
        used = set(graph.walk([graph.edge_of(objective.value)]))
        for edge, name in objective.gates.names.items():
            if edge[0] in used and (own := self._lengths_of(self._origins_behind([edge]))) == set(shape_of(*edge)[:1]):
                by_module[name] |= own
        return max(by_module.values(), key=len, default=set())

    def _origins_behind(self, edges: Iterable[graph.Edge]) -> set[int]:
        nodes = graph.walk(edges, follow=lambda node: () if node in self._node_origins else node.next_functions)
        return set().union(*(self._node_origins.get(node, ()) for node in nodes))

    def _model_origins(self, objective: StepObjective, reduction: Reduction) -> set[int]:
        """Returns the lengths of the origins of the model outputs that this term uses, without its targets."""
        return self._lengths_of(
            self._origins_behind(graph.reaches(reduction.edge, objective.edges) or [reduction.edge])
        )


def _first_length(reduction: Reduction) -> int:
    return max(((shape_of(*edge) or (1,))[0] for edge, _ in reduction.summands), default=1)
