"""Walks the autograd graph of a tapped forward pass, to find how each chosen parameter was used."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from curv._capture.taps import Call, Taps
from curv._errors import attempt
from curv._graph import graph
from curv._graph.cut import Cotangent, Cut, Found, Site, find_owners
from curv._graph.owners import Owners
from curv._torch import has_saved_hooks, saved_axes, saved_by, shape_of

_INDEXING = ("Index", "Take", "Put", "MaskedSelect", "MaskedScatter", "PackPadded", "Segment", "Sparse")
_ALONG_AN_AXIS = ("Gather", "Scatter", "Sort", "Topk")
_PICKING = ("Select", "Unbind")
_REORDERING = _INDEXING + _ALONG_AN_AXIS + _PICKING


class GraphSurvey:
    """The layer calls and parameter uses in the graph behind `edges`.

    `taps` maps each call to its tap node, and `nodes` lists the graph's nodes outside the tapped layers.
    """

    def __init__(self, taps: Taps, edges: Iterable[graph.Edge]) -> None:
        self._taps, self._examples = taps, 0
        self._users: dict[graph.Node, list[graph.Node]] = defaultdict(list)
        self.taps: dict[Call, graph.Node] = {}
        self.nodes = self._walk_around_layers([node for node, _ in edges if node is not None])
        self._kinds = tuple(map(type, self.nodes))
        self.leaves = self._leaves_in(self.nodes)
        """The node that writes `.grad`, for each parameter that is used."""
        self.strays = set(self.leaves)
        """The parameters that are also used outside their tapped layer, which no rule can cover."""
        self.sites: dict[Call, list[Site]] = {}
        """Where each call's backprops are read."""
        self.inside_layers: list[graph.Node] = []
        """The nodes inside the tapped layers."""
        for call, tap in self.taps.items():
            inside, entrance, *_ = tap.next_functions
            self.inside_layers += (nodes := list(graph.walk([inside], stop=[entrance])))
            used = self._leaves_in(nodes)
            self.strays |= used.keys() ^ call.names.values()
            self.leaves |= used

    def counting(self, examples: int, of_call: Callable[[Call], int] | None = None) -> "GraphSurvey":
        """Sets the batch size, and fills `sites`. Returns `self`.

        A call whose output is broadcast over the batch, such as a position embedding, then gets backprops for each
        example. `of_call` gives the number of examples for a call that sees only part of the batch.
        """
        self._examples = examples
        for call, tap in self.taps.items():
            self.sites[call] = [
                Site((node, 0), 1) for node in self._follow_broadcasts(tap, of_call(call) if of_call else examples)
            ] or [Site((tap, 0), call.axes)]
        return self

    @property
    def calls(self) -> list[Call]:
        return list(self.taps)

    @property
    def used(self) -> set[str]:
        return self.strays.union(*(call.names.values() for call in self.taps))

    @cached_property
    def uses(self) -> Counter[str]:
        """How many calls each parameter has."""
        return Counter(name for call in self.taps for name in call.names.values())

    def only_uses(self, names: Container[str]) -> set[Call]:
        """The calls whose parameters are all among `names`, and have no other call."""
        return {call for call in self.taps if all(n in names and self.uses[n] == 1 for n in call.names.values())}

    @property
    def unplaced(self) -> list[Call]:
        """The calls whose first axis is not the batch's, judging by its length."""
        return [
            call
            for call in self.sites
            if not call.broadcast and not (call.axes and call.output_shape[0] == self._examples)
        ]

    @property
    def structure(self) -> Hashable:
        """A hashable summary of the graph, which differs when other code has run."""
        return self._kinds, tuple(call.layer_name for call in self.taps), frozenset(self.strays), self.reorders

    @cached_property
    def reorders(self) -> bool:
        """Whether the graph indexes by data after a call, so that the examples' order may differ between batches."""
        if not (kinds := {kind for kind in set(self._kinds) if kind.__name__.startswith(_REORDERING)}):
            return False
        follows = graph.Ancestry(lambda node: getattr(node, "taps", None) is self._taps)
        return any(type(node) in kinds and follows(node) and self._moves_positions(node) for node in self.nodes)

    def find(
        self, cut: Cut, cotangent: Cotangent, calls: Iterable[Call], others: Mapping[Any, Site] = {}
    ) -> dict[object, Found]:
        """Finds which example each position belongs to, for these calls and for the sites in `others`."""
        sites = {(call, k): site for call in calls for k, site in enumerate(self.sites[call])}
        everything: dict[object, Site] = {**sites, **others}  # type: ignore[dict-item]
        found = find_owners(cut, cotangent, everything, dict.fromkeys(everything, Owners(self._examples)))
        result = {key: found[key] for key in others}
        for call, k in sites:
            owners, reached = found[call, k]
            if k and not all(
                each and each.first for each in (owners, result[call].owners)
            ):  # the sites' backprops get summed
                owners = None
            result[call] = Found(owners, reached)
        return result

    def place(self, call: Call, owners: Owners) -> None:
        """Stores `owners` on the call, or None if the examples are simply its first axis."""
        as_assumed = owners.first and (call.broadcast or (call.axes and call.output_shape[0] == self._examples))
        call.owners = None if as_assumed else owners

    def _walk_around_layers(self, pending: list[graph.Node]) -> list[graph.Node]:
        """Like `graph.walk`, but skips the inside of tapped layers. Inlined, since the Monitor runs it every step."""
        users, taps, seen = self._users, self._taps, dict[graph.Node, None]()
        for node in pending:
            users[node].append(None)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen[node], sources = None, node.next_functions
            if getattr(node, "taps", None) is taps:
                self.taps[node.call], sources = node, sources[1:2]
            for source, _ in sources:
                if source is not None:
                    users[source].append(node)
                    pending.append(source)
        return list(seen)

    def _moves_positions(self, node: graph.Node) -> bool:
        """Whether this indexing node can move values from one example to another."""
        kind = graph.kind_of(node)
        if kind == "IndexBackward0":  # `logits[:, last]` and `logits[arange(n), last]` leave each example in its place
            if self._taps.passive and has_saved_hooks(node):  # reading the index would run the user's hooks
                return True
            with attempt(), self._taps.active():
                first = saved_by(node, "indices")[0]
                in_order = first is None or first.flatten().tolist() == list(range(self._examples))
                return not (in_order and shape_of(node)[0] == shape_of(*node.next_functions[0])[0] == self._examples)
        if kind.startswith(_INDEXING):
            return True
        shape, axes = (
            shape_of(*node.next_functions[0]) if node.next_functions[0][0] else shape_of(node),
            saved_axes(node),
        )
        if kind.startswith(_PICKING):
            return axes == [0] and shape[0] == self._examples
        return len(shape) < 2 or axes != [len(shape) - 1]

    def _leaves_in(self, nodes: Iterable[graph.Node]) -> dict[str, graph.Node]:
        names, leaves = self._taps.names, [node for node in nodes if graph.kind_of(node) == "AccumulateGrad"]
        return {name: node for node in leaves if (name := names.get(id(node.variable))) is not None}

    def _follow_broadcasts(self, tap: graph.Node, examples: int) -> list[graph.Node]:
        """The nodes that broadcast the tap's output over the batch, or `[]` if it has any other use.

        Each gets a hook that saves the per-example backprops before autograd sums them.
        """
        call, found, pending = tap.call, [], [tap]
        while pending:
            source = pending.pop()
            for user in self._users[source]:
                kind = graph.kind_of(user)
                if kind in graph.ORDER_PRESERVING:
                    pending.append(user)
                    continue
                if kind not in ("AddBackward0", "ExpandBackward0", "RepeatBackward0"):
                    return []
                before, after = shape_of(source), shape_of(user)
                first, *rest = (1,) * (len(after) - len(before)) + before or (0,)
                tiled = kind == "RepeatBackward0" and tuple(rest) != after[1:]
                if first != 1 or after[0] != examples or tiled or saved_by(user, "alpha", 1) != 1:
                    return []
                found.append((user, rest))
        for user, rest in () if call.broadcast else found:
            user.register_prehook(partial(_catch, self._taps, call, rest))
        call.broadcast = True
        return [user for user, _ in found]


def _catch(taps: Taps, call: Call, shape: list[int], gradients: tuple[Tensor | None, ...]) -> None:
    """Saves the gradient at a broadcast as (n, *output_shape), for the call's tap to pick up."""
    if taps.receive and (gradient := gradients[0]) is not None:
        examples = len(gradient)
        call.spread.append(gradient.detach().sum_to_size(examples, *shape).reshape(examples, *call.output_shape))
