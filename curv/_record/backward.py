"""One `backward()` call of the script: its loss value and its autograd graph."""

import inspect
import math
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from curv import _torch
from curv._record.transfers import Number, Transfers

_COMBINING = ("AddBackward", "SubBackward", "StackBackward")
_SCALING = ("MulBackward", "DivBackward", "NegBackward", "SumBackward", "MeanBackward", "ToCopyBackward")


class WalkedGraph(NamedTuple):
    """A graph's nodes and leaves. `parts` groups the leaves' ids by loss terms that share no node with the others."""

    nodes: list[Any]
    leaves: dict[int, Tensor]
    parts: list[set[int]]


class RecordedBackward:
    """One `backward()` call. It holds the graph only until `release`, which is called when `backward()` returns.

    Attributes:
        terms: the values of the roots, times their gradients; None if one is not a real scalar.
        factor: the constant by which the loss was last multiplied, if that was asked for.
        keeps_graph: whether it was called with `retain_graph`.
        runs: how many runs it gave gradients to.
        is_used: whether an optimizer has stepped on its gradients.
    """

    def __init__(self, roots: Sequence[Any], gradients: Sequence[Any], transfers: Transfers, with_factor: bool) -> None:
        self.roots = roots
        self.thread, self.runs, self.is_used = threading.get_ident(), 0, False
        self.keeps_graph = False
        self.leaf_ids: set[int] = set()  # filled once the graph is walked
        terms: list[Any] = [_term(root, gradient, transfers) for root, gradient in zip(roots, gradients, strict=True)]
        self.terms: list[Number] | None = None if None in terms else terms
        factor = _torch.constant_factor(roots[0].grad_fn) if with_factor and self.terms else None
        self.factor = 1.0 if factor is None else transfers.number(factor)

    @property
    def edges(self) -> list[tuple[Any, int]]:
        """Where the pass starts: each root's node, with the number of its output."""
        edges = ((root.grad_fn, root.output_nr) if isinstance(root, Tensor) else root[:2] for root in self.roots)
        return [edge for edge in edges if edge[0] is not None]

    @cached_property
    def graph(self) -> WalkedGraph:
        nodes, parts = _walk([node for node, _ in self.edges])
        leaves = {id(node.variable): node.variable for node in nodes if _is_leaf(node)}
        self.leaf_ids.update(leaves)
        return WalkedGraph(nodes, leaves, parts)

    def release(self) -> None:
        self.roots = ()
        vars(self).pop("graph", None)


def call_site() -> tuple[tuple[int, int], ...]:
    """The call stack outside curv, as (code id, line) pairs. The micro-batches of one loop have equal stacks."""
    frame, site = inspect.currentframe(), []
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("curv."):
            site.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


def _term(root: Any, gradient: Tensor, transfers: Transfers) -> Number | None:
    if not (isinstance(root, Tensor) and root.numel() == 1 and root.is_floating_point()):
        return None
    if type(root) is not Tensor and _torch.is_sharded(root):
        # The value of a loss that is still a sum over ranks would take a collective.
        if not all(each.is_replicate() for each in root.placements):  # type: ignore[attr-defined]
            return None
        root, gradient = _torch.shard(root), _torch.shard(gradient)
    return root.item() * gradient.item() if root.is_cpu else transfers.number(root.detach() * gradient.detach())


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _walk(roots: list[Any]) -> tuple[list[Any], list[set[int]]]:
    """All nodes, and the leaves' ids for each set of the loss's summands that shares no node with the others."""
    top: dict[Any, None] = {}
    summands, pending = [], list(roots)
    while pending:
        if (node := pending.pop()) in top:
            continue
        kind, sources = type(node).__name__, _sources(node)
        is_sum = kind.startswith(_COMBINING) or (kind.startswith(_SCALING) and len(sources) == 1)
        if is_sum and (kind == "StackBackward0" or math.prod(_torch.shape_of(node)) == 1):
            top[node] = None
            pending += sources
        else:
            summands.append(node)
    summand_of: dict[Any, int] = {}
    joined_to = list(range(len(summands)))  # a later summand with which each shares a node, or else itself

    def last_joined(number: int) -> int:
        while joined_to[number] != number:
            joined_to[number] = number = joined_to[joined_to[number]]
        return number

    for number, summand in enumerate(summands):
        pending = [summand]
        while pending:
            if (node := pending.pop()) not in summand_of:
                summand_of[node] = number
                pending += _sources(node)
            elif summand_of[node] != number:
                joined_to[last_joined(summand_of[node])] = number
    parts: dict[int, set[int]] = {}
    for node in filter(_is_leaf, summand_of):
        parts.setdefault(last_joined(summand_of[node]), set()).add(id(node.variable))
    return [*top, *summand_of], list(parts.values())
