"""What a forward pass did with the chosen parameters, from a walk of its graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor

from curv._capture.taps import Call, Taps
from curv._torch import saved_axes, saved_by, shape_of
from curv._workload import graph
from curv._workload.cut import Cotangent, Cut, Found, Site, find_owners
from curv._workload.owners import Owners

_INDEXING = ("Index", "Take", "Put", "MaskedSelect", "MaskedScatter", "PackPadded", "Segment", "Sparse")
_ALONG_AN_AXIS = ("Gather", "Scatter", "Sort", "Topk")
_PICKING = ("Select", "Unbind")


class Survey:
    """The graph behind `edges`. From then on, its calls that are broadcast over the batch (position embeddings)
    get backprops for each example too."""

    def __init__(self, taps: Taps, edges: Iterable[graph.Edge], examples: int) -> None:
        self._taps, self._examples = taps, examples
        users: dict[graph.Node, list[graph.Node]] = defaultdict(list)
        tapped = []

        def around_layers(node: graph.Node) -> Iterable[graph.Edge]:
            sources = node.next_functions
            if getattr(node, "taps", None) is taps:
                tapped.append(node)
                sources = sources[1:2]
            for source, _ in sources:
                users[source].append(node)
            return sources

        starts = list(edges)
        for node, _ in starts:
            users[node].append(None)
        self.nodes = list(graph.walk(starts, follow=around_layers))
        self.kinds = tuple(map(type, self.nodes))
        """Tells this graph from one of other code."""
        self.strays = self._names_in(self.nodes)
        """The parameters that are also used where no call sees it."""
        self.sites: dict[Call, list[Site]] = {}
        """Where each call's backprops are read."""
        for tap in tapped:
            call, (inside, entrance, *_) = tap.call, tap.next_functions
            used = self._names_in(graph.walk([inside], stop=[entrance]))
            self.strays |= used.symmetric_difference(call.names.values())
            spreaders = self._follow_broadcasts(tap, users)
            self.sites[call] = [Site((node, 0), 1) for node in spreaders] or [Site((tap, 0), call.axes)]

    @property
    def calls(self) -> list[Call]:
        return list(self.sites)

    @property
    def used(self) -> set[str]:
        return self.strays.union(*(call.names.values() for call in self.sites))

    @property
    def unplaced(self) -> list[Call]:
        """The calls whose first axis cannot be the examples."""
        return [
            call
            for call in self.sites
            if not call.broadcast and not (call.axes and call.output_shape[0] == self._examples)
        ]

    @property
    def reorders(self) -> bool:
        """Whether the graph indexes by data after a call, and so may shuffle one batch's examples and not another's."""
        kinds = {kind for kind in set(self.kinds) if kind.__name__.startswith(_INDEXING + _ALONG_AN_AXIS + _PICKING)}
        suspects = [node for node in self.nodes if type(node) in kinds and self._moves_positions(node)] if kinds else []
        follows_call = graph.Ancestry(lambda node: getattr(node, "taps", None) is self._taps)
        return any(map(follows_call, suspects))

    def find(
        self, cut: Cut, cotangent: Cotangent, calls: Iterable[Call], others: Mapping[object, Site] = {}
    ) -> dict[object, Found]:
        """The owners of these calls' positions, and of any `others`."""
        sites = {(call, k): site for call in calls for k, site in enumerate(self.sites[call])}
        everything: dict[object, Site] = {**sites, **others}  # type: ignore[dict-item]
        found = find_owners(cut, cotangent, everything, dict.fromkeys(everything, Owners(self._examples)))
        result = {key: found[key] for key in others}
        for call, k in sites:
            owners, reached = found[call, k]
            if call.broadcast and not (owners and owners.first and result.get(call, found[call, k]).owners):
                owners = None
            result[call] = Found(owners, reached)
        return result

    def place(self, call: Call, owners: Owners) -> None:
        as_assumed = call.broadcast or (owners.first and call.axes and call.output_shape[0] == self._examples)
        call.owners = None if as_assumed else owners

    def _moves_positions(self, node: graph.Node) -> bool:
        kind = graph.kind_of(node)
        if kind.startswith(_INDEXING):
            return True
        shape, axes = (
            shape_of(*node.next_functions[0]) if node.next_functions[0][0] else shape_of(node),
            saved_axes(node),
        )
        if kind.startswith(_PICKING):
            return axes == [0] and shape[0] == self._examples
        return len(shape) < 2 or axes != [len(shape) - 1]

    def _names_in(self, nodes: Iterable[graph.Node]) -> set[str]:
        names = self._taps.names
        return {names[id(leaf)] for leaf in graph.leaves(nodes) if id(leaf) in names}

    def _follow_broadcasts(self, tap: graph.Node, users: Mapping[graph.Node, list[graph.Node]]) -> list[graph.Node]:
        """If the tap's output is only ever spread over the batch: the nodes that do it, which then hand over the
        backprops before they are summed."""
        call, found, pending = tap.call, [], [tap]
        while pending:
            source = pending.pop()
            for user in users[source]:
                kind = graph.kind_of(user)
                if kind in graph.ORDER_PRESERVING:
                    pending.append(user)
                    continue
                if kind not in ("AddBackward0", "ExpandBackward0", "RepeatBackward0"):
                    return []
                before, after = shape_of(source), shape_of(user)
                first, *rest = (1,) * (len(after) - len(before)) + before or (0,)
                tiled = kind == "RepeatBackward0" and tuple(rest) != after[1:]
                if first != 1 or after[0] != self._examples or tiled or saved_by(user, "alpha", 1) != 1:
                    return []
                found.append((user, rest))
        for user, rest in () if call.broadcast else found:
            user.register_prehook(partial(_catch, self._taps, call, rest))
        call.broadcast = True
        return [user for user, _ in found]


def _catch(taps: Taps, call: Call, shape: list[int], gradients: tuple[Tensor | None, ...]) -> None:
    if taps.receive and (gradient := gradients[0]) is not None:
        examples = len(gradient)
        call.spread.append(gradient.detach().sum_to_size(examples, *shape).reshape(examples, *call.output_shape))
