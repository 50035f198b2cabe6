"""The Monitor's self-check: finds, on the user's graph, which example each position of each layer belongs to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from curv._capture.survey import GraphSurvey
from curv._capture.taps import Call
from curv._graph import graph
from curv._graph.cut import Cut, Found, Site
from curv._graph.grouping import GUESSES, Guess, agrees_with, anchors_of, by_reach, groupings
from curv._graph.lineage import is_data, mark_as_data, time_first_entrances
from curv._graph.owners import Owners
from curv._graph.summands import Reduction, learned_weights, reductions_in, summands_of
from curv._monitor.batch_axis import SHARED, axis_of, is_reusable, owners_along
from curv._monitor.micro_batch import MicroBatch, outputs_among
from curv._torch import saved_axes, saved_by, shape_of
from curv._workload.parameters import describe

_BATCH_NORMS = graph.kinds("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeBatchNormLegit")
_CUTTING = graph.kinds("Slice", "Split", "SplitWithSizes", "UnsafeSplit", "UnsafeSplitWithSizes")
_RESHAPING = graph.kinds("View", "UnsafeView", "ReshapeAlias")


@dataclass
class BatchLayout:
    """The batch axis of each layer call. It is reused for graphs of the same structure with other sizes."""

    axes: list[int] = field(default_factory=list)  # of the examples, for each call
    guess: Guess = GUESSES[0]
    interaction: str = ""  # why the examples have no gradients of their own, beyond BatchNorm
    normalised: bool = False  # whether a batch norm couples them
    reusable: bool = True  # whether it holds for other data

    def owners(self, calls: Sequence[Call], examples: int) -> list[Owners | None] | None:
        """Each call's owners in a new batch; None for a call without a batch axis. None if the shapes do not fit."""
        found: list[Owners | None] = []
        for call, axis in zip(calls, self.axes, strict=True):
            if axis == SHARED or call.broadcast:
                found.append(Owners(examples) if axis == 0 else None)
            elif owners := owners_along(axis, call.output_shape, examples):
                found.append(owners)
            else:
                return None
        return found


class LiveGraph:
    """The graph of one of the user's `backward()` calls. `owners` is set by `check`, or from a cached layout."""

    def __init__(
        self, survey: GraphSurvey, roots: Sequence[tuple[graph.Edge, Tensor]], batches: list[MicroBatch]
    ) -> None:
        self.survey, self.batches, self._roots = survey, batches, roots
        self.examples = sum(batch.examples for batch in batches)
        self.owners: list[Owners | None] = []
        self.device = roots[0][1].device
        self._cut: Cut | None = None

    @cached_property
    def nodes(self) -> list[graph.Node]:
        return list(dict.fromkeys(self.survey.nodes + self.survey.inside_layers))

    @cached_property
    def _reductions(self) -> list[Reduction]:
        for call, tap in self.survey.taps.items():
            if not (call.note and call.note.has_lineage):
                mark_as_data(tap)
        return reductions_in(self._roots, self.examples, is_data)

    @cached_property
    def _summands(self) -> dict[graph.Edge, Tensor]:
        return summands_of(self._reductions)

    @cached_property
    def _outputs(self) -> dict[graph.Edge, MicroBatch]:
        return {edge: batch for edge, batch in outputs_among(self.nodes).items() if prod(shape_of(*edge)) > 1}

    def count(self, examples: int) -> None:
        self.examples = examples
        self.survey.counting(examples, lambda call: call.note.examples if call.note and self.batches[1:] else examples)

    @cached_property
    def _time_first(self) -> list[graph.Edge]:
        return time_first_entrances(self.nodes)

    def learned_weights(self, parameters: Mapping[str, Tensor]) -> list[str]:
        return learned_weights(self._reductions, parameters)

    def signed_gradients(self, layout: BatchLayout, signs: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of the examples' losses, each times its sign."""
        edges = list(self._summands)
        cut = self._cut or next(groupings(edges, (), self.examples, self.device, [layout.guess]))[1]
        return cut.pull(cut.weighted(list(self._summands.values()), signs), leaves)

    def check(self) -> BatchLayout:
        """Try each way to count and group the examples, until each position that depends on them has one owner."""
        layout, first_count = BatchLayout(interaction="the loss is no sum of one term for each example"), self.examples
        couplers = [node for node in self.nodes if graph.kind_of(node) in _BATCH_NORMS and _mixes_examples(node)]
        outputs = {edge: Site.of_vectors(edge, self.examples) for edge in self._outputs if is_data(edge[0])}
        outputs |= {edge: Site(edge, 2) for edge in self._time_first}
        with _bypassing_batch_norms(couplers):
            for tried, (guess, cut, anchors) in enumerate(self._candidates()):
                self.count(cut.examples)
                is_plain = guess in GUESSES and guess[1] == "in order" and cut.examples == first_count
                found = self._find(cut, outputs)
                by_edge = {
                    (self.survey.taps[key], 0) if isinstance(key, Call) else key: each for key, each in found.items()
                }
                shared = [key for key, each in found.items() if each.owners is None and self._is_data(key)]
                owned = {edge: each.owners for edge, each in by_edge.items() if each.owners}
                if not shared and agrees_with(anchors, owned) and self._keeps_input_axis(by_edge):  # type: ignore[arg-type]
                    self._cut, self.owners = cut, [found[call].owners for call in self.survey.calls]
                    return replace(self._layout(found, guess, is_plain), normalised=bool(couplers))
                if shared and not tried:
                    layout.interaction = _interaction(shared)
        self.examples = first_count
        return layout

    @cached_property
    def _flattened_lengths(self) -> set[int]:
        """Lengths of first axes with an equal block for each example: the loss's, and reshaped batch axes.

        Axes that are later sliced or split are left out: their blocks may differ in length. Only a layout with the
        first count of examples is reused, so this is computed once."""
        views = (node for node in self.nodes if graph.kind_of(node) in _RESHAPING)
        pairs = [{*shape_of(node)[:1], *shape_of(*node.next_functions[0])[:1]} for node in views]
        pairs = [pair for pair in pairs if not any(length % self.examples for length in pair)]
        found = {self.examples, *(length for edge in self._summands for length in shape_of(*edge)[:1])}
        while more := set().union(*(pair for pair in pairs if pair & found)) - found:
            found |= more
        cuts = (node for node in self.nodes if graph.kind_of(node) in _CUTTING and saved_axes(node) == [0])
        lengths = ((shape_of(*node.next_functions[0])[0], shape_of(node)[0]) for node in cuts)
        return found - {whole for whole, part in lengths if part < whole}

    def _find(self, cut: Cut, outputs: Mapping[graph.Edge, Site]) -> dict[object, Found]:
        """The owners of the calls and `outputs`."""
        if not (outputs or self.survey.calls):
            return {}
        found = self.survey.find(cut, list(self._summands.values()), self.survey.calls, outputs)
        # A layer that only a penalty uses has no backprops here, and may be as long as the batch by chance.
        of_examples = set(graph.walk(self._summands))
        return found | {call: Found(None, True) for call, tap in self.survey.taps.items() if tap not in of_examples}

    def _keeps_input_axis(self, found: Mapping[object, Found]) -> bool:
        """Where the model has swapped its input's first two axes, the examples must be on the second."""
        each = ((found[edge], shape_of(*edge)) for edge in self._time_first if shape_of(*edge)[1] == self.examples)
        return all(not reached or (owners and owners.axis_in(shape) == 1) for (owners, reached), shape in each)

    def _is_data(self, key: object) -> bool:
        """Whether the call or output depends on the batch. A broadcast call, such as a position embedding, does not."""
        return not isinstance(key, Call) or (not key.broadcast and is_data(self.survey.taps[key]))

    def _candidates(self) -> Iterator[tuple[Guess, Cut, set[graph.Edge]]]:
        summands, counts = list(self._summands), [self.examples]
        if not summands:
            return
        lengths = {shape[0] for edge in summands if (shape := shape_of(*edge))}
        if len(self.batches) > 1:  # each call's examples are new, or else all calls have the same
            if cut := self._cut_by_model_call(summands):
                yield (0, "joined"), cut, set()
            counts = [min(batch.examples for batch in self.batches)]
        else:  # packed graphs and joined pairs have fewer examples than their input is long
            counts += sorted(
                length
                for length in lengths - {1, self.examples}
                if length < self.examples or length in self.batches[0].second_axes
            )
        outputs = [*self._outputs, *self._time_first, *((tap, 0) for tap in self.survey.taps.values())]
        for count in counts[:2]:
            anchors = anchors_of(summands, [edge for edge in outputs if is_data(edge[0])], count)
            # With no layer to test it on, a flattened length must be one that an input can have.
            is_plausible = anchors or len(self.batches) > 1 or lengths <= {count, *self.batches[0].flat_lengths}
            for guess, cut in groupings(summands, anchors, count, self.device) if count > 1 and is_plausible else ():
                yield guess, cut, anchors

    def _cut_by_model_call(self, summands: list[graph.Edge]) -> Cut | None:
        """Groups the summands on the guess that each call of the model has its own examples. None if that fails."""
        starts = dict(
            zip(self.batches, accumulate((batch.examples for batch in self.batches), initial=0), strict=False)
        )
        outputs = [*self._outputs.items(), *(((tap, 0), call.note) for call, tap in self.survey.taps.items())]
        fitting = {
            edge: batch for edge, batch in outputs if batch in starts and shape_of(*edge)[:1] == (batch.examples,)
        }
        anchors = {
            edge: Owners(self.examples, index=starts[batch] + torch.arange(batch.examples, device=self.device))
            for edge, batch in fitting.items()
            if any(edge in graph.reaches(summand, fitting) for summand in summands)
        }
        reached = by_reach(summands, anchors, self.examples, self.device) if anchors else {}
        owners = [each for edge in summands if (each := reached.get(edge))]
        return Cut(summands, owners, self.examples, self.device) if len(owners) == len(summands) else None

    def _layout(self, found: Mapping[object, Found], guess: Guess, is_plain: bool) -> BatchLayout:
        layout = BatchLayout(guess=guess, reusable=is_plain and not self.survey.reorders)
        for call in self.survey.calls:
            (owners, reached), shape = found[call], call.output_shape
            if owners is None or call.broadcast:
                axis = SHARED if owners is None else 0
            else:
                axis = axis_of(owners, shape[: call.axes])
                layout.reusable &= is_reusable(axis, owners, shape, self._flattened_lengths)
            # Without backprops, as LoRA's first factor is at first, only an unmistakable shape can be trusted.
            layout.reusable &= reached or (axis == 0 and self.examples not in shape[1 : call.axes])
            layout.axes.append(axis)
        assert self._cut is not None
        layout.reusable &= all(owners.index is None for owners in self._cut.owners)
        return layout


def _interaction(shared: list[object]) -> str:
    calls = [key for key in shared if isinstance(key, Call)]
    if len(calls) < len(shared):
        return "the examples interact in the loss, as they do in a contrastive one"
    layer = describe(calls[0].layer_name, calls[0].layer)
    return f"the examples interact after {layer}, or do not lie along the input's first axis"


def _mixes_examples(batch_norm: graph.Node) -> bool:
    """Whether this batch norm mixes examples. InstanceNorm uses the same node with a batch of one, and does not."""
    return bool(saved_by(batch_norm, "training", True)) and shape_of(batch_norm)[0] > 1


@contextmanager
def _bypassing_batch_norms(batch_norms: list[graph.Node]) -> Iterator[None]:
    """Makes the batch norms' backward the identity, so that any other interaction between examples shows."""

    def pass_through(
        inputs: tuple[Tensor | None, ...], outputs: tuple[Tensor | None, ...]
    ) -> tuple[Tensor | None, ...]:
        return None if inputs[0] is None else outputs[0], *inputs[1:]

    with ExitStack() as hooks:
        for node in batch_norms:
            hooks.enter_context(node.register_hook(pass_through))
        yield
