"""Signed gradients without a second backward pass.

A junction is a node at which a parameter without a rule meets the data. If each position of its outputs has an owner,
a pass with signs on the examples' losses would bring it the user's own backprops, times those signs. So only that one
node need run twice.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from graphlib import TopologicalSorter
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curv import _torch
from curv._capture.taps import is_tap
from curv._errors import attempt
from curv._monitor.axes import axis_of, lasts, owners_along
from curv._monitor.matrix_products import Factors, Overwritten, Product, data_of, starts_a_graph
from curv._rows import coarsest, tolerance
from curv._rows.norms import sq_norm
from curv._workload import graph
from curv._workload.cut import Found, Site
from curv._workload.lineage import is_data
from curv._workload.owners import Owners
from curv._workload.summands import shaped

_MOST = 2  # junctions for a parameter, on average; with more, a whole pass is quicker, unless they are products
Gradients = tuple[Tensor | None, ...]


class _Junction(NamedTuple):
    place: int  # of its node in the walk of the graph
    slots: list[int]  # those of its inputs that lead to the parameters
    behind: list[int]  # the places of the nodes on the way there, each before its sources
    axes: dict[int, int]  # of the examples, for each output that has a gradient


class Step(NamedTuple):
    """A junction in a living graph."""

    node: graph.Node
    owners: dict[int, Owners]
    slots: list[int]
    behind: list[graph.Node]
    names: Mapping[graph.Node, str]  # of the parameters, by their nodes
    product: Product | None


@dataclass
class Junctions:
    """It holds no node, and serves any graph that is wired alike."""

    names: set[str]
    _wiring: Hashable
    _junctions: list[_Junction]
    confirmed: set[str] = field(default_factory=set)  # the parameters for which a whole pass gave the same

    @classmethod
    def find(
        cls,
        nodes: Sequence[graph.Node],
        summands: Collection[graph.Edge],
        leaves: Mapping[str, graph.Node],
        loops: bool,
    ) -> "Junctions | None":
        """None unless they are few, and every way from the `summands` to the `leaves` passes exactly one.

        With `loops` there may be any number of products, though each makes the check dearer."""
        test = partial(is_data, presumed=starts_a_graph) if loops else is_data
        holds_data = cache(lambda node: node is not None and test(node))
        if not (leaves and all(holds_data(node) for node, _ in summands)):
            return None
        data = dict.fromkeys(graph.walk(summands, follow=lambda n: [e for e in n.next_functions if holds_data(e[0])]))
        leads_to_leaf = graph.Ancestry(set(leaves.values()).__contains__)
        places, junctions, reached = _places(nodes), [], set[graph.Node]()
        for node in data:
            sources = enumerate(node.next_functions)
            if slots := {slot: edge for slot, edge in sources if edge[0] not in data and leads_to_leaf(edge[0])}:
                behind = _users_first(dict.fromkeys(filter(leads_to_leaf, graph.walk(slots.values()))))
                junctions.append(_Junction(places[node], list(slots), [places[each] for each in behind], {}))
                reached.update(behind)
        names = {node: name for name, node in leaves.items()}
        count = sum(not (loops and Product.at(nodes[each.place], each.slots, names)) for each in junctions)
        if count > _MOST * len(leaves) or not reached.isdisjoint(data) or set(leaves.values()) - reached:
            return None
        # Owners are sought in real numbers only.
        if any(_torch.dtype_of(nodes[junction.place]).is_complex for junction in junctions):
            return None
        return cls(set(leaves), _wiring(nodes), junctions)

    def sites(self, nodes: Sequence[graph.Node], examples: int) -> dict[tuple[int, int], Site]:
        """The outputs whose owners `learn` needs, by place and number."""
        places, own = _places(nodes), {nodes[junction.place] for junction in self._junctions}
        edges = (edge for node in nodes for edge in node.next_functions if edge[0] in own)
        return {(places[edge[0]], edge[1]): Site.of_vectors(edge, examples) for edge in edges}

    def learn(
        self, sites: Mapping[tuple[int, int], Site], found: Mapping[tuple[int, int], Found], flattened: Container[int]
    ) -> bool:
        """Returns whether every site had backprops to judge by, and a layout that `lasts`."""
        axes = {junction.place: junction.axes for junction in self._junctions}
        for (place, output), site in sites.items():
            (owners, reached), shape = found[place, output], _torch.shape_of(*site.edge)[: site.axes]
            if not (owners and reached and lasts(axis := axis_of(owners, shape), owners, shape, flattened)):
                return False
            axes[place][output] = axis
        return True

    def steps_in(self, nodes: Sequence[graph.Node], leaves: Mapping[str, graph.Node], examples: int) -> list[Step]:
        """Empty if this graph differs, if a parameter has hooks, or if running a node twice could leave a trace."""
        if leaves.keys() != self.names or _wiring(nodes) != self._wiring:
            return []
        if any(_torch.gradient_hooks(leaf.variable) for leaf in leaves.values()):
            return []
        names, steps = {node: name for name, node in leaves.items()}, []
        for place, slots, behind, axes in self._junctions:
            node, others = nodes[place], [nodes[each] for each in behind]
            found = ((k, owners_along(axis, _torch.shape_of(node, k), examples)) for k, axis in axes.items())
            owners = {k: each for k, each in found if each}
            product = Product.at(node, slots, names) if axes.get(0) != 1 else None  # its examples must be rows
            is_safe = (
                _torch.can_keep_saved(node)
                if product
                else all(map(_runs_twice_unseen, (node, *filterfalse(is_tap, others))))
            )
            if len(owners) < len(axes) or not is_safe:
                return []
            steps.append(Step(node, owners, slots, others, names, product))
        return steps


class Signer:
    """Adds up Σ ±cᵢ during one of the user's backward passes. Each sum is whole before its parameter's gradient is."""

    def __init__(self, steps: list[Step], signs: Tensor, confirmed: set[str]) -> None:
        self._steps, self._signs, self._confirmed = steps, signs, confirmed
        self._sums: dict[str, Tensor] = {}
        self._factors = Factors(signs)

    def prehooks(self, on_trial: bool) -> Iterator[tuple[graph.Node, Callable[[Gradients], None]]]:
        """`on_trial`, a failure only leaves the parameters unconfirmed."""
        add = attempt()(self._add) if on_trial else self._add
        return ((step.node, partial(add, step)) for step in self._steps)

    def pop(self, name: str) -> Tensor | None:
        self._collect(self._factors.pop(name))
        return self._sums.pop(name, None)

    def confirm(self, name: str, expected: Tensor | None) -> None:
        with suppress(Overwritten):
            if (found := self.pop(name)) is not None and expected is not None:
                slack = tolerance(coarsest([found.dtype, torch.float16]))  # TF32 products have float16's precision
                if sq_norm(found - expected) <= slack**2 * sq_norm(expected):
                    self._confirmed.add(name)

    def _add(self, step: Step, gradients: Gradients) -> None:
        if step.product and gradients[0] is not None and (data := data_of(step.node)).layout == torch.strided:
            self._collect(self._factors.add(step.product, step.owners[0], data.detach(), gradients[0].detach()))
        else:
            self._rerun(step, gradients)

    def _collect(self, parts: Iterable[tuple[str, Tensor]]) -> None:
        try:
            for name, part in parts:
                _add_to(self._sums, name, part)
        except Overwritten:
            self._confirmed.clear()  # so that later steps take a whole pass
            raise

    @torch.no_grad()
    def _rerun(self, step: Step, gradients: Gradients) -> None:
        """The nodes are called directly, since the engine would run the user's hooks on them once more."""
        arrived: dict[graph.Node, dict[int, Tensor]] = defaultdict(dict)

        def run(node: graph.Node, given: Mapping[int, Tensor], slots: Iterable[int]) -> None:
            parts = _derivative(node, given)
            for slot in slots:
                (source, output), part = node.next_functions[slot], parts[slot] if slot < len(parts) else None
                if source is not None and part is not None:
                    _add_to(arrived[source], output, shaped(part, _torch.shape_of(source, output)))

        signed = {k: step.owners[k].weighted(part, self._signs) for k, part in enumerate(gradients) if part is not None}
        if signed:
            run(step.node, signed, step.slots)
        for node in step.behind:
            if not (given := arrived.pop(node, None)):
                continue
            if node in step.names:
                _add_to(self._sums, step.names[node], given[0].to(node.variable.dtype))
            else:
                run(node, given, range(len(node.next_functions)))


def _derivative(node: graph.Node, given: Mapping[int, Tensor]) -> Gradients:
    if is_tap(node):
        return (given[0],)
    with _torch.keeping_saved(node):
        return _torch.backward_of(node, given)


def _add_to(sums: dict[Any, Tensor], key: object, part: Tensor) -> None:
    sums[key] = sums[key] + part if key in sums else part


def _runs_twice_unseen(node: graph.Node) -> bool:
    return _torch.is_builtin(node) and _torch.can_keep_saved(node)


def _users_first(nodes: Collection[graph.Node]) -> list[graph.Node]:
    sources = {node: [source for source, _ in node.next_functions if source in nodes] for node in nodes}
    return list(TopologicalSorter(sources).static_order())[::-1]


def _places(nodes: Sequence[graph.Node]) -> dict[graph.Node, int]:
    return {node: place for place, node in enumerate(nodes)}


def _wiring(nodes: Sequence[graph.Node]) -> Hashable:
    place = _places(nodes).get
    sources = [(place(source), output) for node in nodes for source, output in node.next_functions]
    return tuple(map(type, nodes)), tuple(sources)
