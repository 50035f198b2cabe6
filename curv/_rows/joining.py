"""Concatenates `Rows`, across backward passes or across batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from curv._rows.rows import Rows, by_kind
from curv._rows.terms import EXAMPLES, STACKS, Term


def _joined(parts: Sequence[Rows], axis: int) -> tuple[Term, ...]:
    """Concatenate the terms of each kind along `axis`, with zeros for a part that lacks that kind."""
    terms = []
    for kind, (template, *_) in by_kind(term for rows in parts for term in rows.terms).items():
        first, *rest = (
            next((term for term in rows.terms if term.kind == kind), None) or template.zeros(rows.stacks, rows.examples)
            for rows in parts
        )
        terms.append(first.joined(rest, axis))  # type: ignore[arg-type]
    return tuple(terms)


def stack(parts: Sequence[Rows]) -> Rows:
    """Concatenate along the stack axis. All parts must come from the same forward pass."""
    return replace(parts[0], terms=_joined(parts, STACKS), stacks=sum(rows.stacks for rows in parts))


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Concatenate along the example axis. Parts with fewer stacks or positions are padded with zeros."""
    stacks = max(rows.stacks for rows in parts)
    parts = [rows if rows.terms else replace(rows, stacks=stacks) for rows in parts]
    parts = [
        rows if rows.stacks == stacks else stack([rows, replace(rows, terms=(), stacks=stacks - rows.stacks)])
        for rows in parts
    ]
    return replace(parts[0], terms=_joined(parts, EXAMPLES), examples=sum(rows.examples for rows in parts))


class Stacks:
    """Collects each parameter's rows over several backward passes through one graph, storing the inputs once."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Rows]] = defaultdict(list)

    def add(self, name: str, rows: Rows, keep_factors: bool = False) -> None:
        earlier, rows = self._parts[name], rows.compact(keep_factors)
        earlier.append(rows.sharing_inputs(earlier[0]) if earlier else rows)

    def joined(self) -> dict[str, Rows]:
        """Each parameter's stacked rows. It empties the collection as it goes, to limit peak memory."""
        return {name: stack(self._parts.pop(name)) for name in list(self._parts)}
