"""Signed gradients without a second backward pass.

A junction is a node at which a parameter without a rule meets the data. If each position of its outputs has an owner,
a pass with signs on the examples' losses would bring it the user's own backprops, times those signs. So only that one
node need run twice.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv import _torch
from curv._capture.taps import Call
from curv._errors import attempt
from curv._monitor.axes import axis_of, describes, owners_along
from curv._rows import coarsest, tolerance
from curv._rows.norms import sq_norm
from curv._workload import graph
from curv._workload.cut import Found, Site
from curv._workload.lineage import is_data
from curv._workload.owners import Owners
from curv._workload.summands import shaped

_MOST = 2  # junctions for each parameter; with more, as in a loop over time, a whole pass is quicker
Gradients = tuple[Tensor | None, ...]


class _Junction(NamedTuple):
    place: int  # of its node in the walk of the graph
    slots: list[int]  # those of its inputs that lead to the parameters
    behind: list[int]  # the places of the nodes that they lead to
    axes: dict[int, int]  # of the examples, for each output that has a gradient


class Step(NamedTuple):
    """A junction in a living graph."""

    node: graph.Node
    owners: dict[int, Owners]
    slots: list[int]
    parameters: dict[str, Tensor]


@dataclass
class Junctions:
    """It holds no node, and serves any graph that is wired alike."""

    names: set[str]
    _wiring: Hashable
    _junctions: list[_Junction]
    confirmed: set[str] = field(default_factory=set)  # the parameters for which a whole pass gave the same

    @classmethod
    def find(
        cls, nodes: Sequence[graph.Node], summands: Collection[graph.Edge], leaves: Mapping[str, graph.Node]
    ) -> "Junctions | None":
        """None unless they are few, and every way from the `summands` to the `leaves` passes exactly one."""
        holds_data = cache(lambda node: node is not None and is_data(node))
        if not (leaves and all(holds_data(node) for node, _ in summands)):
            return None
        data = dict.fromkeys(graph.walk(summands, follow=lambda n: [e for e in n.next_functions if holds_data(e[0])]))
        leads_to_leaf = graph.Ancestry(set(leaves.values()).__contains__)
        places, junctions, reached = _places(nodes), [], set[graph.Node]()
        for node in data:
            sources = enumerate(node.next_functions)
            if slots := {slot: edge for slot, edge in sources if edge[0] not in data and leads_to_leaf(edge[0])}:
                behind = list(graph.walk(slots.values()))
                junctions.append(_Junction(places[node], list(slots), [places[each] for each in behind], {}))
                reached.update(behind)
        if len(junctions) > _MOST * len(leaves) or not reached.isdisjoint(data) or set(leaves.values()) - reached:
            return None
        return cls(set(leaves), _wiring(nodes), junctions)

    def sites(self, nodes: Sequence[graph.Node], examples: int) -> dict[tuple[int, int], Site]:
        """The outputs whose owners `learn` needs, by place and number."""
        places, own = _places(nodes), {nodes[junction.place] for junction in self._junctions}
        edges = (edge for node in nodes for edge in node.next_functions if edge[0] in own)
        return {(places[edge[0]], edge[1]): Site.of_vectors(edge, examples) for edge in edges}

    def learn(self, sites: Mapping[tuple[int, int], Site], found: Mapping[tuple[int, int], Found]) -> bool:
        """Returns whether every site had backprops to judge by, and a regular layout."""
        axes = {junction.place: junction.axes for junction in self._junctions}
        for (place, output), site in sites.items():
            (owners, reached), shape = found[place, output], _torch.shape_of(*site.edge)[: site.axes]
            if not (owners and reached and describes(axis := axis_of(owners, shape), owners, shape)):
                return False
            axes[place][output] = axis
        return True

    def steps_in(self, nodes: Sequence[graph.Node], leaves: Mapping[str, graph.Node], examples: int) -> list[Step]:
        """Empty if this graph differs, or if running a part of it twice could leave a trace."""
        if leaves.keys() != self.names or _torch.retaining_gradients() or _wiring(nodes) != self._wiring:
            return []
        names, steps = {node: name for name, node in leaves.items()}, []
        for place, slots, behind, axes in self._junctions:
            node, others = nodes[place], [nodes[each] for each in behind]
            owners = {k: owners_along(axis, _torch.shape_of(node, k), examples) for k, axis in axes.items()}
            if not (all(owners.values()) and all(_runs_twice_unseen(each, self.names) for each in (node, *others))):
                return []
            steps.append(Step(node, owners, slots, {names[n]: n.variable for n in others if n in names}))  # type: ignore[arg-type]
        return steps


class Signer:
    """Adds up Σ ±cᵢ during one of the user's backward passes. Each sum is whole before its parameter's gradient is."""

    def __init__(self, steps: list[Step], signs: Tensor, confirmed: set[str]) -> None:
        self._steps, self._signs, self._confirmed = steps, signs, confirmed
        self._sums: dict[str, Tensor] = {}

    def prehooks(self, on_trial: bool) -> Iterator[tuple[graph.Node, Callable[[Gradients], None]]]:
        """`on_trial`, a failure only leaves the parameters unconfirmed."""
        add = attempt()(self._add) if on_trial else self._add
        return ((step.node, partial(add, step)) for step in self._steps)

    def pop(self, name: str) -> Tensor | None:
        return self._sums.pop(name, None)

    def confirm(self, name: str, expected: Tensor | None) -> None:
        if (found := self.pop(name)) is not None and expected is not None:
            slack = tolerance(coarsest([found.dtype, torch.float16]))  # TF32 products have float16's precision
            if sq_norm(found - expected) <= slack**2 * sq_norm(expected):
                self._confirmed.add(name)

    @torch.no_grad()
    def _add(self, step: Step, gradients: Gradients) -> None:
        if all(part is None for part in gradients):
            return
        each = enumerate(gradients)
        signed = [part if part is None else step.owners[k].weighted(part, self._signs) for k, part in each]
        sources, parts = step.node.next_functions, _torch.backward_of(step.node, *signed)
        given = [(sources[slot], part) for slot in step.slots if (part := parts[slot]) is not None]
        if not given:
            return
        seeds = [shaped(part, _torch.shape_of(*edge)).to(_torch.dtype_of(*edge)) for edge, part in given]
        roots, targets = [GradientEdge(*edge) for edge, _ in given], list(step.parameters.values())
        found = torch.autograd.grad(roots, targets, seeds, retain_graph=True, allow_unused=True)
        for name, part in zip(step.parameters, found, strict=True):
            if part is not None:
                self._sums[name] = self._sums[name] + part if name in self._sums else part


def _runs_twice_unseen(node: graph.Node, names: set[str]) -> bool:
    """A tap does if all its parameters go by signs, as a table of relative positions does."""
    call = getattr(node, "call", None)
    is_idle_tap = isinstance(call, Call) and not call.broadcast and names.issuperset(call.names.values())
    return (is_idle_tap or _torch.is_builtin(node)) and _torch.holds_what_it_saved(node)


def _places(nodes: Sequence[graph.Node]) -> dict[graph.Node, int]:
    return {node: place for place, node in enumerate(nodes)}


def _wiring(nodes: Sequence[graph.Node]) -> Hashable:
    place = _places(nodes).get
    sources = [(place(source), output) for node in nodes for source, output in node.next_functions]
    return tuple(map(type, nodes)), tuple(sources)
