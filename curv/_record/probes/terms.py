"""Takes the loss apart into its terms, and compares their gradients on the weights that they share."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._graph import graph
from curv._graph.graph import Edge, Node
from curv._graph.summands import shaped
from curv._record.probes.notes import Target, Value, note_of, notes_of
from curv._record.probes.passes import CannotProbe, ProbedGraph
from curv._record.tensors import norms, real_values
from curv._torch import DDP_OUTPUT_NODE, backward_of, saved_by, shape_of

_MOST_TERMS = 8
_ADDING = graph.kinds("Add", "Sub", "Stack")
_REDUCING = graph.kinds("Sum", "Mean")
_LINEAR = _ADDING | _REDUCING | graph.ORDER_PRESERVING | graph.kinds("Neg", "Rsub")
_LAYERS = "Addmm", "Mm", "Convolution"


class _Part(NamedTuple):
    edge: Edge
    gradient: Tensor  # of the loss with respect to it
    weight: float  # the constant on its mean


@dataclass
class _Term:
    """The parts that one place in the code has made, as a loop over time steps or over weights does."""

    source: str | None
    parts: list[_Part] = field(default_factory=list)
    value: float = 0.0


class TermsProbe:
    def __init__(self) -> None:
        self._log: dict[int, dict[str, Any]] = {}  # by site

    def __call__(self, probed: ProbedGraph, step: int) -> dict[str, Any]:
        terms = _terms(probed)
        if len(terms) > _MOST_TERMS:
            raise CannotProbe(f"the loss has more than {_MOST_TERMS} terms")
        squares = {site: _squared_norms(probed, term) for site, term in terms.items()} if len(terms) > 1 else {}
        for site in squares:
            self._log.setdefault(site, _first_entry(terms[site]))
        for site, own in squares.items():
            others = {other: _ratio(theirs, own) for other, theirs in squares.items() if other != site}
            strongest = max(others, key=others.__getitem__)
            reading = {"value": terms[site].value, "ratio": others[strongest], "by": list(self._log).index(strongest)}
            if np.isfinite([reading["value"], reading["ratio"]]).all():
                self._log[site]["readings"].append({"step": step, **reading})
        return {"terms": list(self._log.values())}


def _first_entry(term: _Term) -> dict[str, Any]:
    nodes = graph.walk([term.parts[0].edge])
    return {
        "source": term.source,
        "weight": sum(part.weight for part in term.parts),
        "has_target": _has_target(term),
        "has_layers": any(graph.kind_of(node).startswith(("Addmm", "Convolution")) for node in nodes),
        "readings": [],
    }


def _terms(probed: ProbedGraph) -> dict[int, _Term]:
    edge, gradient = _along_chain(probed.root, probed.root_gradient)[-1]
    if len(branches := _branches(edge, gradient)) < 2:
        return {}
    # A factor on the whole loss, such as a loss scale, is no term's weight.
    common = float(gradient.abs().sum()) / (len(branches) if graph.kind_of(edge[0]) == "StackBackward0" else 1)
    terms: dict[int, _Term] = {}
    while branches:
        chain = _along_chain(*branches.pop(0))
        if len(further := _branches(*chain[-1])) > 1:
            branches[:0] = further
            continue
        noted = [(*link, note) for link in reversed(chain) if (note := note_of(link[0][0], Value))]
        edge, gradient, note = min(noted, key=lambda link: link[2].value.ndim)  # where it was reduced, if it was
        term = terms.setdefault(note.site, _Term(note.source))
        term.parts.append(_Part(edge, gradient, _weight(*chain[-1]) / common))
        term.value += float((note.value * gradient).sum()) / common
    return terms


def _along_chain(edge: Edge, gradient: Tensor) -> list[tuple[Edge, Tensor]]:
    """Follows constant factors, sums and means back, until the loss branches or is no longer a scalar or a vector."""
    chain = [(edge, gradient)]
    while len(inputs := _linear_inputs(*chain[-1])) == 1 and len(shape_of(*inputs[0][0])) <= 1:
        chain += inputs
    return chain


def _branches(edge: Edge, gradient: Tensor) -> list[tuple[Edge, Tensor]]:
    """The summands, if the script computed each. Those inside one call, as with label smoothing, are one term."""
    inputs = _linear_inputs(edge, gradient)
    return inputs if all(note_of(source, Value) and not output for (source, output), _ in inputs) else []


@torch.no_grad()
def _linear_inputs(edge: Edge, gradient: Tensor) -> list[tuple[Edge, Tensor]]:
    node, output = edge
    if graph.kind_of(node) == DDP_OUTPUT_NODE:
        return [(node.next_functions[output], gradient)]
    if not (graph.kind_of(node) in _LINEAR or graph.is_scaling(node)):
        return []
    pairs = zip(node.next_functions, backward_of(node, {0: gradient}), strict=True)
    return [(source, shaped(part, shape_of(*source))) for source, part in pairs if source[0] and part is not None]


def _weight(edge: Edge, gradient: Tensor) -> float:
    """So a sum over the examples, divided by their number, has a weight of 1 or more."""
    node, weight = edge[0], float(gradient.abs().sum())
    if graph.kind_of(node) in graph.kinds("Sum") or saved_by(node, "reduction") == 2:
        source = next(source for source in node.next_functions if source[0])
        return weight * prod(shape_of(*source)) / gradient.numel()
    return weight


def _has_target(term: _Term) -> bool:
    """Whether the term compares a prediction with data, as a regulariser does not."""

    def follow(node: Node) -> Any:
        return () if graph.kind_of(node).startswith(_LAYERS) else node.next_functions

    targets = (note for node in graph.walk([term.parts[0].edge], follow=follow) for note in notes_of(node, Target))
    return any(
        not note.is_picked and note.values.numel() and note.values.min() != note.values.max() for note in targets
    )


def _squared_norms(probed: ProbedGraph, term: _Term) -> np.ndarray:
    """For each parameter; NaN where the term does not depend on it."""
    gradients = probed.pull({part.edge: part.gradient for part in term.parts}, probed.parameters)
    found = {place: real_values(each) for place, each in enumerate(gradients) if each is not None}
    squares = np.full(len(probed.parameters), np.nan)
    if found:
        squares[list(found)] = np.square(norms(list(found.values())).tolist())
    return squares


def _ratio(theirs: np.ndarray, own: np.ndarray) -> float:
    """Of the gradients' norms on the weights that both terms train; zero if there are none."""
    shared = ~np.isnan(theirs + own)
    return float(np.sqrt(theirs[shared].sum() / own[shared].sum())) if own[shared].sum() > 0 else 0.0
