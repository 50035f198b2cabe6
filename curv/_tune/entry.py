"""`tune`: finds the learning rate and the batch size for the run that the user will make."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm

from curv._budget import Budget, Deadline, OutOfTime
from curv._distributed import Ranks
from curv._errors import InputError, attempt
from curv._options import bound, integer
from curv._state.model_state import gradients_set_aside
from curv._tune.advice import advice, no_advice
from curv._tune.batch_cache import CPU, BatchCache
from curv._tune.batch_traits import measure_traits
from curv._tune.branch_run import BranchRequest
from curv._tune.branch_trainer import BranchTrainer
from curv._tune.branches import Branches
from curv._tune.evaluation_batches import evaluation_batches
from curv._tune.lightning_module import Configuration, configuration_of
from curv._tune.notes import input_notes
from curv._tune.optimizer_set import OptimizerSet
from curv._tune.plan import Plan, checked_sizes, read_ahead
from curv._tune.rate_search import SHORTEST_BRANCH, RateSearch
from curv._tune.result import Tuning
from curv._tune.schedule import Multiplier, Schedule, can_be_read, read_scheduler
from curv._tune.size_search import SizeSearch
from curv._workload import Batch, LossFunction, TrainingStep, Workload
from curv._workload.batch import is_batch
from curv._workload.count_note import count_note

Clip = Callable[[list[Tensor]], object]

_ALWAYS_COPIED = 2**26  # bytes of untrained tensors to copy in advance; watching for writes slows small steps


def tune(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    optimizer: Any = None,
    training_step: TrainingStep | None = None,
    horizon: int | None = None,
    schedule: str | Multiplier | LRScheduler | None = None,
    sizes: Iterable[int] | None = None,
    held_out: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    clip: float | Clip | None = None,
    seconds: float | None = None,
    memory_limit: float | None = None,
    offload: bool = False,
    distributed: bool = True,
) -> Tuning:
    """The peak learning rate that ends your run at the least held-out loss, and the batch size that gets there soonest.

    Both come from short runs of real training (branches). Each starts from the present weights with `optimizer`
    restarted, goes through your whole schedule, and is judged at its last weights. The model, the optimizer and the
    tensors that their steps change are left as found. In a process group every rank calls this, and the branches are
    divided among them.

    Args:
        optimizer: The one that you train with, or a list of them.
        horizon: The steps that remain in your run, at `batch_size`. By default 800, or four times `steps`.
        schedule: "constant" (the default), "linear" or "cosine" to zero, a function from the fraction of the horizon
            (0 to 1) to a multiplier, or a torch scheduler that you step after every step.
        sizes: The batch sizes to compare with yours. Pass yours alone to get only the rate.
        held_out: Batches to judge on. By default the first examples of `data`, which branches then skip.
        steps: The length of the longest branches: a quarter of `horizon`, up to 1,000, or what `seconds` allows.
        batch_size: The examples in one of your steps. By default the first batch's size times the number of ranks.
        clip: The largest gradient norm, or a function that clips the parameters' gradients.
        seconds: A time limit. The call ends after the pass or the read that is then under way.
        offload: Keep the copies of the weights and of the optimizer's state on the CPU.

    >>> import torch
    >>> model, x = nn.Linear(8, 1), torch.randn(4000, 8) * torch.logspace(0, -1, 8)
    >>> sgd = torch.optim.SGD(model.parameters(), lr=1e-3)
    >>> result = tune(model, (x, x.sum(1, True)), nn.MSELoss(), optimizer=sgd, batch_size=16, sizes=[16], horizon=80)
    >>> result.learning_rate > 0.03
    True
    """
    ranks = Ranks(distributed)
    with ExitStack() as stack:
        with ranks.together():
            steps = None if steps is None else integer("steps", steps, SHORTEST_BRANCH)
            horizon = None if horizon is None else integer("horizon", horizon, steps or SHORTEST_BRANCH)
            batch_size = None if batch_size is None else integer("batch_size", batch_size)
            deadline, clipping, sizes = Deadline(seconds), _clipping(clip), checked_sizes(sizes)
            workload = Workload(model, loss, None, training_step, precise=False)
            if ranks.count > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in workload.modules):
                raise InputError(
                    "SyncBatchNorm would join ranks that are on different branches. Tune before converting."
                )
            configured = configuration_of(workload.model) if optimizer is None else Configuration(optimizer)
            has_schedule = schedule is not None or can_be_read(configured.scheduler)
            optimizers = OptimizerSet(configured.optimizers, workload.model, has_schedule)
            room = _spare_bytes(optimizers, Budget(memory_limit, workload.device), offload and workload.device != CPU)
            workload.keeps_tf32 = True
            workload.also_restore([clipping, *optimizers.hooks()], ignored=optimizers.state.optimizers)
            _save_state(stack, workload, optimizers, offload)
            workload.state.undo_log.keep_all_within(min(room / 4, _ALWAYS_COPIED))
            data_room = (room if workload.device == CPU else Budget(None, CPU).limit) / 4
            cache = BatchCache(workload, data, data_room, deadline)
            judged_on = None if held_out is None else BatchCache(workload, held_out, data_room, deadline, "held_out")
        size = batch_size or sum(ranks.gather(cache.first.size))
        epoch_steps = _epoch_steps(data, cache, size, ranks)
        if horizon is None and (remaining := configured.remaining_steps(epoch_steps)):
            horizon = max(remaining, steps or SHORTEST_BRANCH)
        settings = steps, horizon, batch_size, sizes, optimizers.rate
        ranks.require_same(settings, "`steps`, `horizon`, `batch_size`, `sizes` and rate")
        plan_within = partial(Plan.of, steps, horizon, sizes is not None and set(sizes) <= {size})
        plan = plan_within()
        with ranks.together():
            cache.first.require_one_unit()
            first = _at_most(size, cache.first)
            known = _schedule(schedule, configured, epoch_steps, plan.horizon, workload.model, deadline)
        shape = known or Schedule.named("constant")
        notes = input_notes(workload.model, data, cache.first, optimizers, horizon, epoch_steps, known, ranks)
        progress = stack.enter_context(tqdm(desc="tune", unit=" steps", leave=False, disable=bool(ranks.index) or None))
        try:
            with _out_of_time_together(ranks), workload.state.undo_log.recording():
                traits = measure_traits(workload, first, deadline)
                cache.can_split = traits.can_split
                deadline.check()
                notes += filter(None, [count_note(workload, cache.first)])
            affordable = deadline.seconds / traits.seconds_per_example
            plan = read_ahead(plan_within, min(ranks.gather(affordable / size)), size, cache, ranks)
            # Half of the room is for activations, whose gradients take as much again. A pass cannot be interrupted.
            fitting = min(room / 4 / max(traits.bytes_per_example, 1), affordable / 10)
            largest_pass = max(int(fitting) * traits.can_join, first.size)
            with _out_of_time_together(ranks):
                eval_batches = evaluation_batches(cache, judged_on, size, plan.evaluated(size), largest_pass, deadline)
            eval_batches = ranks.gather([] if ranks.index else eval_batches)[0]
            with _out_of_time_together(ranks):
                trainer = BranchTrainer(
                    workload,
                    optimizers,
                    shape,
                    cache,
                    traits,
                    clipping,
                    eval_batches,
                    largest_pass,
                    deadline,
                    progress.update,
                )
        except OutOfTime:
            return ranks.gather(no_advice(size, optimizers.rate, plan, shape, deadline.elapsed, notes))[0]
        branches = Branches(trainer, ranks, size, partial(_show_branch, progress))
        empty = no_advice(size, optimizers.rate, plan, shape, deadline.elapsed, notes)
        return ranks.gather(_search(empty, branches, plan, sizes, judged_on is not None or cache.has_held_out))[0]


def _search(empty: Tuning, branches: Branches, plan: Plan, sizes: tuple[int, ...] | None, is_held_out: bool) -> Tuning:
    if too_small := [size for size in sizes or () if branches.size != size < branches.smallest_size]:
        raise InputError(f"These batches cannot be cut to {too_small[0]}: `sizes` start at {branches.smallest_size}.")
    rates = RateSearch(branches, plan.steps, plan.horizon, plan.rate_budget, may_shorten=not plan.is_given)
    with suppress(OutOfTime):
        rates.run(plan.short_steps)
    size_search = SizeSearch(rates, sizes, plan.budget, plan.is_given) if rates.is_resolved else None
    with suppress(OutOfTime):
        if size_search:
            size_search.run()
    return advice(empty, rates, size_search, branches.out_of_time, is_held_out)


def _epoch_steps(data: Any, cache: BatchCache, size: int, ranks: Ranks) -> float:
    """The steps in one pass over `data`, or NaN if its length is unknown."""
    batches = math.nan
    with attempt():  # a DataLoader has `__len__` even if its dataset has none
        batches = 1 if is_batch(data) else len(data)
    return sum(ranks.gather(batches * cache.first.size)) / size


def _schedule(
    given: Any, configured: Configuration, epoch_steps: float, horizon: int, model: nn.Module, deadline: Deadline
) -> Schedule | None:
    """The one that was passed, or else a LightningModule's own. None if neither is known."""
    if isinstance(given, LRScheduler):
        return Schedule.of(read_scheduler(given, horizon, model, deadline))
    if given is not None:
        return Schedule.of(given)
    if can_be_read(configured.scheduler) and (every := configured.steps_between_updates(epoch_steps)) > 0:
        return Schedule.of(read_scheduler(configured.scheduler, horizon / every, model, deadline))
    return None


@contextmanager
def _out_of_time_together(ranks: Ranks) -> Iterator[None]:
    """As `ranks.together`. If the time runs out on one rank, `OutOfTime` is raised on all."""
    finished = False
    with ranks.together(), suppress(OutOfTime):
        yield
        finished = True
    if not all(ranks.gather(finished)):
        raise OutOfTime


def _at_most(size: int, batch: Batch) -> Batch:
    if size >= batch.size:
        return batch
    if batch.is_packed:
        raise InputError(
            f"A batch of {batch.size} of this data cannot be cut to `batch_size={size}`. Pass a loader of that size."
        )
    return batch.select(slice(size))


def _clipping(clip: float | Clip | None) -> Clip:
    if callable(clip):
        return clip
    if clip is None or not 0 < bound("clip", clip) < math.inf:
        return lambda parameters: None
    return partial(nn.utils.clip_grad_norm_, max_norm=clip)


def _spare_bytes(optimizers: OptimizerSet, budget: Budget, offload: bool) -> float:
    """The bytes that are left for activations and data."""
    weights = sum(parameter.nbytes for parameter in optimizers.parameters)
    own_state = sum(tensor.nbytes for tensor in optimizers.state.tensors())
    branch = weights + (own_state or 2 * weights)  # its gradients and its optimizer's state
    needed = branch - own_state if offload else branch + weights
    remedy = "Train fewer parameters" if offload else "Pass `offload=True` to keep them off the accelerator"
    budget.require(needed, "The copies of the weights and of the optimizer's state", remedy)
    return budget.limit - needed


def _save_state(stack: ExitStack, workload: Workload, optimizers: OptimizerSet, offload: bool) -> None:
    """Save the model, the gradients and the optimizers. Closing `stack` restores them."""
    stack.enter_context(workload)
    workload.state.reset_with_cloned_buffers()
    stack.enter_context(gradients_set_aside(optimizers.parameters))  # some may be outside the model
    stack.enter_context(optimizers.state.restored_afterwards(offload))
    for parameter in optimizers.parameters:
        workload.state.undo_log.keep(parameter, CPU if offload else None)


def _show_branch(progress: tqdm, request: BranchRequest) -> None:
    progress.set_postfix_str(f"batch size {request.size:,}, rate {request.rate:.2g}")
