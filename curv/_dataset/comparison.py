"""`compare_gradients`: whether sources of data or terms of a loss conflict, which dominates, and which is noisier."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import Capture
from curv._capture.preconditioning import scales_for
from curv._critical.progress import Progress
from curv._dataset.comparison_result import GradientComparison
from curv._dataset.gradient_moments import compared
from curv._dataset.source import Source, require_memory
from curv._dataset.terms import term_sources
from curv._distributed import Ranks
from curv._errors import InputError
from curv._optimizers import Divisor, divisors
from curv._options import integer
from curv._planning import Data, RepeatedData
from curv._workload import LossFunction, Patterns, TrainingStep, Workload, require_targets
from curv._workload.parameters import reusable

_TWO_WAYS = (
    'Pass two or more sources, as in `{"web": loader_a, "code": loader_b}`, or one loader and a `loss` or '
    '`training_step` that returns two or more terms, as in `{"task": ..., "kl": ...}`.'
)
_LEFT_OUT = "Left out, for lack of a gradient: {}. To compare a term, return it without `detach()` or `item()`."


def compare_gradients(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: Patterns = None,
    optimizer: Any = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
    distributed: bool = True,
) -> GradientComparison:
    """Compares the mean gradients of several sources of data, or of several terms of a loss; see docs/compare.md.

    The result has `cosine[a, b]` and `norm[a]` of the mean gradients, and `variance[a]` of one example's gradient.
    Each is an `Estimate`, corrected for sampling noise. `per_parameter[name]` has the same three.

    Args:
        data: A dict from each source's name to its batch or iterable of batches. Or one such, if the `loss` or
            `training_step` returns a dict of terms, to compare those.
        optimizer: With Adam, AdamW or RMSprop, which divide by D, each gradient g becomes D^-½g.
        seed: For the random projections from which the intervals of large parameters come.

    >>> import torch
    >>> model, x = nn.Linear(1, 1, bias=False), torch.ones(8, 1)
    >>> _ = nn.init.zeros_(model.weight)
    >>> found = compare_gradients(model, {"up": (x, x), "down": (x, -3 * x)}, nn.MSELoss())
    >>> round(found.cosine["up", "down"].value, 6), round(found.norm["down"].value, 6)
    (-1.0, 6.0)
    """
    ranks = Ranks(distributed)
    with ranks.together():
        seed, params = integer("seed", seed, None), reusable(params)
        workload = Workload(model, loss, params, training_step, precise=False)
        budget, found = Budget(memory_limit, workload.device), divisors(optimizer, workload.parameters)
        by_term = not isinstance(data, Mapping) or any(isinstance(value, Tensor) for value in data.values())
    ranks.require_same((list(workload.parameters), by_term, bool(found), seed), "kind of `data`, `params` and `seed`")
    with Capture(workload, budget, check) as shared:
        constants: list[str] = []
        if by_term:
            with _explaining_dict(data):
                sources, constants = term_sources(model, params, shared, data, ranks)
        else:
            ranks.require_same(list(data), "names of sources")
            with ranks.together():
                sources = {name: _source(shared, name, each, bool(found)) for name, each in data.items()}
        left_out = (_LEFT_OUT.format(", ".join(map(repr, constants))),) if constants else ()
        if len(sources) < 2:
            advice = left_out[0] if left_out else _TWO_WAYS
            raise InputError(f"There is nothing to compare: curv found {list(sources)}. {advice}")
        result = _compared(sources, by_term, found, seed, ranks)
    return replace(result, notes=result.notes + left_out)


def _source(capture: Capture, name: str, data: Any, repeated: bool) -> Source:
    """`repeated` is for an optimizer, whose scales take a pass of their own."""
    read = (RepeatedData if repeated else Data)(capture.workload, data, capture.budget)
    is_loaded = not (repeated or isinstance(data, tuple | list | Mapping | Tensor))
    return Source(capture, read, False, f"the source {name!r}", is_loaded)


@contextmanager
def _explaining_dict(data: Any) -> Iterator[None]:
    """A dict of tensors is one batch. If the user's step cannot take it, it was probably meant as sources."""
    try:
        yield
    except (TypeError, AttributeError, KeyError) as error:
        if not isinstance(data, Mapping):
            raise
        raise InputError(
            f"`data` is a dict of tensors, so curv took it for one batch, which failed with {error!r}. If each tensor "
            'is a source, put it in a list, as in `{"web": [x_web], "code": [x_code]}`.'
        ) from error


def _compared(
    sources: Mapping[str, Source], by_term: bool, found: Mapping[str, Divisor], seed: int, ranks: Ranks
) -> GradientComparison:
    with ranks.together():
        held = require_memory(list(sources.values()), bool(found))
        causes = [source.prepare(held) for source in sources.values()]
    cause = next(filter(None, chain.from_iterable(ranks.gather(causes))), "")
    scales = _scales(sources, found, ranks) if found else {}
    progress, sums = Progress(None, ranks.index > 0, "compare_gradients"), {}
    for name, source in sources.items():
        with ranks.together():
            sums[name] = source.summed(bool(cause), scales, seed, partial(progress.bar, str(name)))
        sums[name].join(ranks)
        if not sums[name].examples:
            raise InputError(f"The source {name!r} holds no batches. An iterator that was used up is one cause.")
        require_targets(sums[name].weight)
    # In a step that mixes sums and means, a summed term is that much larger than its mean.
    is_mixed = by_term and not all(each.summed_size for each in sums.values())
    factors = [each.examples / each.weight * ((is_mixed and each.summed_size) or 1) for each in sums.values()]
    notes = {
        f"{cause}, so whole batches were compared. `variance` is theirs times their size.": cause,
        "The gradients are in the optimizer's preconditioned coordinates.": found,
    }
    total, per_parameter = compared(sums, factors)
    examples = {name: each.examples for name, each in sums.items()}
    return GradientComparison(*total, per_parameter, examples, by_term, tuple(filter(notes.get, notes)))


def _scales(sources: Mapping[str, Source], found: Mapping[str, Divisor], ranks: Ranks) -> dict[str, Tensor]:
    """Returns D^-½ for a step on the sum of all sources' losses."""
    gradients: dict[str, Tensor] = {}
    for source in sources.values():
        gradients = {name: part.add_(gradients.get(name, 0)) for name, part in source.gradient(ranks).items()}
    return scales_for(found, gradients)
