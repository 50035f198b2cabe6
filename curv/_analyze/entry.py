"""All statistics and spectra of a model, for each parameter and in total."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from tqdm import tqdm

from curv._analyze.analysis_plan import MAX_EXACT_SIDE, AnalysisPlan
from curv._analyze.collect import CollectedRows
from curv._analyze.gradient_curvature import GradientCurvature
from curv._analyze.summaries import Summariser
from curv._budget import Budget
from curv._capture import Capture
from curv._capture.activity import count_not_positive
from curv._capture.preconditioning import scales_for
from curv._distributed import Ranks
from curv._errors import InputError
from curv._optimizers import divisors
from curv._options import choice, integer, number
from curv._planning import Data, Demand, PieceMismatch, Splitter, Trial
from curv._report.report import Block, Report
from curv._state.random_state import RandomState
from curv._stats.statistics import ALONG_GRADIENT, FROM_MEASURES, StatisticsOptions, Summary
from curv._workload import Batch, LossFunction, TrainingStep, Workload, require_targets

_METHODS = ("auto", "exact", "kron", "ekfac")
_progress = partial(tqdm, delay=2, leave=False, disable=None)


def analyze(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    method: str = "auto",
    params: str | Iterable[str] | None = None,
    optimizer: Any = None,
    rcond: float = 1e-6,
    lmb: float = 1e-3,
    samples: int | None = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
    distributed: bool = True,
) -> Report:
    """The curvature and gradient noise of each parameter and of the whole model; see docs/statistics.md.

    Args:
        data: One batch, or an iterable of batches. All their rows are kept, so memory grows with it.
        loss: What you train with. Leave it out for a model that computes its own from `labels`.
        training_step: In place of `loss`: from a batch, as the loader yields it, to its scalar loss.
        method: `exact`, `kron`, `ekfac`, or `auto`: exact up to 2,048 rows or parameters, else `kron`
            with the sharpness and the step sizes measured on the exact H.
        params: Names or globs. By default, all parameters that require gradients.
        optimizer: With Adam, AdamW or RMSprop, which divide by D, g becomes D^-½g and H becomes D^-½HD^-½.
            These have no Kronecker factors, so `auto` draws labels for the large blocks instead.
        rcond: Eigenvalues of H up to this share of the largest are left out of H⁺ and X.
        lmb: The damping in `iH_l2` and `iH_fro`.
        samples: Estimate H from this many drawn labels for each example. `auto` draws 4 above 100 outputs.
        seed: For those draws.
        memory_limit: In bytes; by default half of what is free. Batches are split to fit.
        check: Whether to run the self-check.
        distributed: Whether to combine the data of all ranks, if there is a process group.

    >>> import torch
    >>> model, x, y = nn.Linear(3, 4), torch.randn(8, 3), torch.arange(8) % 4
    >>> analyze(model, (x, y), nn.CrossEntropyLoss())["weight"]["H_rank"]
    9.0
    """
    ranks = Ranks(distributed)
    with ranks.together():
        method, seed = choice("method", method, _METHODS), integer("seed", seed, None)
        rcond, lmb = number("rcond", rcond, below=1), number("lmb", lmb)
        samples = None if samples is None else integer("samples", samples)
        workload = Workload(model, loss, params, training_step)
        capture = Capture(workload, Budget(memory_limit, workload.device), check, count_not_positive)
        found = divisors(optimizer, workload.parameters)
        if found and method in ("kron", "ekfac"):
            raise InputError(
                f'An optimizer\'s scaling leaves no Kronecker factors for method="{method}". Use method="auto".'
            )
    ranks.require_same(
        (list(capture.parameters), bool(found), method, samples, seed),
        "`params`, `optimizer`, `method`, `samples` and `seed`",
    )
    make_plan = partial(AnalysisPlan, method=method, samples=samples, preconditioned=bool(found))
    with capture:
        with ranks.together():
            batches = Data(workload, data, capture.budget)
            trial = _read(batches, capture, make_plan)
        sizes, trials = zip(*ranks.gather((batches.examples, trial)), strict=True)
        with ranks.together():
            if not any(trials):
                raise InputError("`data` is empty: it has no batch.")
            plan = make_plan(max(filter(None, trials), key=lambda trial: trial.width), sum(sizes))
            demand = plan.require_memory(capture.budget, batches.nbytes)
            collection, passes = _collected(capture, batches, plan, demand, seed, sum(sizes[: ranks.index]))
        if ranks.count > 1:
            collection = CollectedRows.joined(ranks.gather(collection), capture.device)
        require_targets(collection.has_targets and collection.weight)
        if found:
            divisor = ranks.count if plan.trial.summed else collection.weight  # as in one step on all the data
            step = {
                name: collection.gradient_sum(name).view(p.shape) / divisor for name, p in workload.parameters.items()
            }
            collection.scales = scales_for(found, step)
        gradient_curvature = GradientCurvature(workload, collection, passes, ranks) if plan.exact_product else None
        options = StatisticsOptions(rcond, lmb, collection.precision)
        return _report(capture, collection, plan, options, gradient_curvature)


def _read(data: Data, capture: Capture, make_plan: Callable[[Trial, int], AnalysisPlan]) -> Trial | None:
    """Reads all batches into memory, and returns a `Trial` on the longest examples. None if there is no batch.

    After 1, 2, 4, … batches it extrapolates the memory needed, so that a loader that is too large fails early.
    """
    trial = None
    for batch in data.read_ahead():
        trial = trial or Trial.run(capture, batch)
        if data.count.bit_count() == 1 and (ahead := data.total_over_read) * data.count > 1:
            capture.budget.require(data.nbytes * ahead, "The data", "Pass fewer examples")
            if data.examples * ahead > MAX_EXACT_SIDE:  # below that, more examples can lead to a cheaper method
                make_plan(trial, int(data.examples * ahead)).require_memory(capture.budget, data.nbytes * ahead)
    return Trial.run(capture, data.widest) if data.widest and data.widest is not data.held[0] else trial


def _collected(
    capture: Capture, data: Data, plan: AnalysisPlan, demand: Demand, seed: int, first_example: int
) -> tuple[CollectedRows, list[tuple[Batch, RandomState]]]:
    """Returns the rows, and each pass's batch with the random state that reproduces its dropout."""
    splitter, start = Splitter(capture.workload, capture.budget, plan.trial.width), RandomState(capture.device)

    def collect() -> tuple[CollectedRows, list[tuple[Batch, RandomState]]]:
        collection, passes, done = CollectedRows(), [], 0
        with _progress(desc="Capturing", total=data.examples, unit="example") as progress:
            for batch in data:
                for piece in splitter.fast_pieces(batch, demand, plan.fastest_piece_size(batch.size, capture.device)):
                    tapped = piece.run(capture)
                    collection.add_pass(tapped, plan, seed, first_example + done)
                    passes.append((piece.batch, tapped.evaluation.random_state))
                    done += tapped.size
                    progress.update(tapped.size)
                    del tapped  # before the next graph is built
        return collection, passes

    with suppress(PieceMismatch):
        return collect()
    splitter.stop_splitting_for_speed()
    capture.forget()
    start.restore()
    return collect()


def _report(
    capture: Capture,
    collection: CollectedRows,
    plan: AnalysisPlan,
    options: StatisticsOptions,
    gradient_curvature: GradientCurvature | None,
) -> Report:
    def block(summary: Summary, method: str, size: int, sampled: bool, general: bool, measured: Sequence[str]) -> Block:
        label, route = f"{method}-sampled" if sampled else method, "general" if general else "fast"
        return Block(summary.values, summary.spectra, label, summary.reasons, size, route, measured)

    scale, blocks = plan.examples / collection.weight, {}
    from_rows = FROM_MEASURES if plan.iterative else ()
    summariser = Summariser(options, plan.size, scale, plan.trial.expand, plan.exact_total, plan.iterative)
    for name, parameter in _progress(capture.parameters.items(), "Statistics", unit="block"):
        summary, method = summariser.add(collection.pop(name, parameter, plan.methods[name]))
        averages, reasons = collection.activity.of(name, scale)
        summary = replace(summary, values=summary.values | averages, reasons=summary.reasons | reasons)
        sampled, general = name in plan.sampled, name in collection.general
        blocks[name] = block(summary, method, parameter.numel(), sampled, general, () if sampled else from_rows)
    method, sampled = "exact" if plan.exact_total else "block-diagonal", bool(plan.sampled)
    grad_curv = gradient_curvature.compute() if gradient_curvature else None  # last, once the rows are freed
    measured = ALONG_GRADIENT if grad_curv is not None else () if sampled else from_rows
    total = block(summariser.total(grad_curv), method, plan.size, sampled, bool(collection.general), measured)
    return Report(blocks, total, plan.examples, plan.samples if sampled else None)
