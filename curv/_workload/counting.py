"""Counts the examples in the user's batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from curv._errors import InputError, attempt
from curv._tree import branches, tensors_in
from curv._workload.batch import Batch, Path, lengths_in
from curv._workload.batch_sources import SourceFinder
from curv._workload.objective import Objective
from curv._workload.step_objective import StepObjective

_MOST_FIELDS = 3  # a list of up to this many tensors of one length holds fields, like `(x, y)`, not examples


class ExampleCounter:
    """Finds the size and the sources of each batch.

    If the fields of a batch differ in length, one trial pass shows which of them count the examples, and later batches
    are read at the same paths. `evaluate` must run the model and the loss as a training step, and change no state."""

    def __init__(self) -> None:
        self._paths: list[Path] = []  # where the lengths are read: one for each source
        self._distinct = 0  # how many different lengths the batch had in which they were found
        self._has_equal_sources = False  # beside one of another length, in that batch

    def for_step(self, batch: Any, evaluate: Callable[[Batch], Objective]) -> Batch:
        """Parses a batch for a training step."""
        lengths = lengths_in(batch)
        if not lengths:
            raise InputError(
                f"The batch, a {type(batch).__name__}, holds no tensor or list with an entry for each example."
            )
        parsed = Batch(batch, None, next(iter(lengths.values())))
        if len(set(lengths.values())) == 1:
            return parsed
        if isinstance(batch, tuple | list):  # it may be a plain list of examples
            lengths[()] = len(batch)
        if self._must_count(lengths):
            self._paths = _paths_of(_lengths_that_count(lengths, parsed, lambda: self._run(parsed, evaluate)), lengths)
        return self._counted(parsed, lengths)

    def for_loss(self, batch: Any, evaluate: Callable[[Batch], Objective]) -> Batch:
        """Parses a batch for a `loss`."""
        parsed = Batch.parse(batch)
        if len({len(tensor) for tensor in tensors_in(parsed.inputs) if tensor.ndim}) < 2:
            return parsed
        lengths = lengths_in(parsed.inputs)
        if self._must_count(lengths):
            self._paths = []
            with attempt():  # the call itself will report what is wrong
                self._paths = _paths_of(self._run(parsed, evaluate)[1], lengths)
        return self._counted(parsed, lengths)

    def _counted(self, batch: Batch, lengths: dict[Path, int]) -> Batch:
        found = [lengths[path] for path in self._paths]
        is_list_of_examples = any(_inside(path, lengths) for path in self._paths)
        has_equal_sources = (self._has_equal_sources and not is_list_of_examples) or 1 < len(set(found)) < len(found)
        return replace(_with_lengths(batch, found) if found else batch, has_equal_sources=has_equal_sources)

    def _run(self, batch: Batch, evaluate: Callable[[Batch], Objective]) -> tuple[list[int], tuple[int, ...]]:
        """Runs a trial pass. Returns the lengths of the tensors that the loss adds up, and of the batch's sources."""
        with SourceFinder((batch.inputs, batch.targets)) as finder:
            try:
                objective = evaluate(batch)
            except InputError:  # a loss for each example of all sources does not fit the first guess of the size
                if len(finder.concatenated) < 2:
                    raise
                objective = evaluate(_with_lengths(batch, finder.concatenated))
        assert isinstance(objective, StepObjective)
        summands = [part for reduction in objective.reductions for _, part in reduction.summands]
        sources = finder.sources(objective)
        self._has_equal_sources = finder.has_equal_sources(objective, sources)
        return [len(part) if part.ndim else 1 for part in summands], sources

    def _must_count(self, lengths: dict[Path, int]) -> bool:
        """Whether a batch needs a new trial: it lacks a known path, or has more different lengths than any before.

        Two sources may differ in length only in a loader's last batch."""
        containers = {path[:-1] for path in lengths if path}
        distinct = len({length for path, length in lengths.items() if path not in containers})
        if distinct <= self._distinct and lengths.keys() >= set(self._paths):
            return False
        self._distinct, self._has_equal_sources = distinct, False
        return True


def in_one_unit(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yields the batches. Raises if sources differ in length in one and are equal, so count as pairs, in another."""
    sources: dict[int, int] = {}  # by the number of tensors in a batch
    for batch in batches:
        if sources.setdefault(len(tensors_in((batch.inputs, batch.targets))), len(batch.sources)) != len(batch.sources):
            raise InputError(
                "The sources have equal lengths in some batches, where they count as pairs, and different lengths in "
                "others, where each example counts. Leave out the odd batches, as `drop_last=True` does a short one."
            )
        yield batch


def may_hold_sources(data: Any) -> bool:
    """Whether `data` is a short list of groups of different lengths, as a DataLoader makes of two sources."""
    if not (isinstance(data, list) and 1 < len(data) <= _MOST_FIELDS + 1) or any(isinstance(x, Tensor) for x in data):
        return False
    lengths = [{tensor.shape[:1] for tensor in tensors_in(entry)} for entry in data]
    return all(len(each) == 1 for each in lengths) and len(set().union(*lengths)) > 1


def _lengths_that_count(
    lengths: dict[Path, int], batch: Batch, run_trial: Callable[[], tuple[list[int], tuple[int, ...]]]
) -> tuple[int, ...]:
    """Returns the number of examples of each source.

    That is the length which all fields share, if there is one. Otherwise a trial pass decides."""
    likely = {path: length for path, length in lengths.items() if path and not _holds_fields(path, lengths)}
    fields = [{length for path, length in likely.items() if path[0] == key} for key in branches(batch.inputs)]
    common = set.intersection(*filter(None, fields))
    lists = [length for path, length in lengths.items() if path and length in common and _inside(path, lengths)]
    if len(common) == 1 and not (len(lists) >= len(fields) and lists[0] <= _MOST_FIELDS):
        return tuple(common)
    lists = [length for length in lists if length > _MOST_FIELDS]
    summands, sources = run_trial()
    if len(set(summands)) > 1 and lists:  # sequences of different lengths
        return (lists[0],)
    if sources and not lists:
        return sources
    wanted = {len(summands)} if set(summands) == {1} and batch.size > 1 else set(summands)
    return (next((length for length in lengths.values() if length in wanted), batch.size),)


def _inside(path: Path, lengths: dict[Path, int]) -> list[int]:
    """Returns the lengths of the entries of the list at `path`; none if `path` is that of a tensor."""
    return [length for at, length in lengths.items() if at[: len(path)] == path != at]


def _holds_fields(path: Path, lengths: dict[Path, int]) -> bool:
    """Whether the container at `path` looks like `(x, y)`: a few entries of one length."""
    return lengths[path] <= _MOST_FIELDS and len(set(_inside(path, lengths))) == 1


def _paths_of(wanted: tuple[int, ...], lengths: dict[Path, int]) -> list[Path]:
    """Returns a path for each `wanted` length. Lists of fields come last, since their length may match by chance."""
    paths = sorted(lengths, key=lambda path: _holds_fields(path, lengths))
    return [next(path for path in paths if lengths[path] == length) for length in wanted]


def _with_lengths(batch: Batch, lengths: list[int]) -> Batch:
    """Returns the batch with one source for each distinct length. Tensors of one length hold the same examples."""
    distinct = tuple(dict.fromkeys(lengths))
    return replace(batch, size=sum(distinct), sources=distinct if len(distinct) > 1 else ())
