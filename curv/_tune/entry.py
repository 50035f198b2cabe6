"""`tune`: finds the batch size and learning rate that lower the loss fastest."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.data import SequentialSampler
from tqdm.auto import tqdm

from curv._budget import Budget, Deadline, OutOfTime
from curv._distributed import Ranks
from curv._errors import InputError
from curv._options import bound, integer
from curv._state.model_state import gradients_set_aside
from curv._tune.advice import advice, no_advice
from curv._tune.averaged_weights import AveragedWeights
from curv._tune.batch_cache import CPU, BatchCache, joined, looks_sorted, regrouped
from curv._tune.batch_traits import measure_traits
from curv._tune.branch_run import BranchRequest
from curv._tune.branch_trainer import BranchTrainer
from curv._tune.optimizer_set import OptimizerSet, configured_by
from curv._tune.result import Tuning
from curv._tune.search import SHORTEST_BRANCH, BranchSearch
from curv._workload import Batch, LossFunction, TrainingStep, Workload
from curv._workload.count_note import count_note

Clip = Callable[[list[Tensor]], object]

STEPS = 200
BRANCHES_IN_ALL = 30  # a search takes about as long as this many branches at the user's size
FEWEST_EVALUATED, MOST_EVALUATED = 512, 4096
_ALWAYS_COPIED = 2**26  # bytes of untrained tensors to copy in advance; watching for writes slows small steps


def tune(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    optimizer: Any = None,
    training_step: TrainingStep | None = None,
    steps: int | None = None,
    horizon: int | None = None,
    batch_size: int | None = None,
    clip: float | Clip | None = None,
    seconds: float | None = None,
    memory_limit: float | None = None,
    offload: bool = False,
    distributed: bool = True,
) -> Tuning:
    """The batch size and learning rate that lower the loss fastest, found by short runs of real training.

    Each run (a branch) starts from the present weights, with `optimizer` restarted. The target is the loss that your
    batch size reaches in `steps`, and other sizes are compared by the time that they need to reach it (after Merrill
    et al. 2025, arXiv:2505.23971). The model, the optimizer and the tensors that their steps change are left as found.
    In a process group every rank calls this, and the branches are divided among them.

    Args:
        optimizer: The one that you train with, or a list of them.
        steps: The length of a branch at `batch_size`: 200, or what `seconds` allows.
        horizon: The steps that remain in your run, at `batch_size`. By default four times `steps`.
        batch_size: The examples in one of your steps. By default the first batch's size times the number of ranks.
        clip: The largest gradient norm, or a function that clips the parameters' gradients.
        seconds: A time limit. The call ends after the pass or the read that is then under way.
        offload: Keep the copies of the weights and of the optimizer's state on the CPU.

    >>> import torch
    >>> model, x = nn.Linear(8, 1), torch.randn(4000, 8) * torch.logspace(0, -1, 8)
    >>> sgd = torch.optim.SGD(model.parameters(), lr=1e-3)
    >>> result = tune(model, (x, x.sum(1, True)), nn.MSELoss(), optimizer=sgd, batch_size=16, steps=20)
    >>> result.learning_rate > 0.03
    True
    """
    ranks = Ranks(distributed)
    with ExitStack() as stack:
        with ranks.together():
            steps = None if steps is None else integer("steps", steps, SHORTEST_BRANCH)
            horizon = None if horizon is None else integer("horizon", horizon, steps or SHORTEST_BRANCH)
            batch_size = None if batch_size is None else integer("batch_size", batch_size)
            deadline, clipping = Deadline(seconds), _clipping(clip)
            workload = Workload(model, loss, None, training_step, precise=False)
            if ranks.count > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in workload.modules):
                raise InputError(
                    "SyncBatchNorm would join ranks that are on different branches. Tune before converting."
                )
            optimizers = OptimizerSet(configured_by(workload.model) if optimizer is None else optimizer, workload.model)
            room = _spare_bytes(optimizers, Budget(memory_limit, workload.device), offload and workload.device != CPU)
            workload.keeps_tf32 = True
            workload.also_restore([clipping, *optimizers.hooks()], ignored=optimizers.state.optimizers)
            weights = _save_state(stack, workload, optimizers, offload)
            workload.state.undo_log.keep_all_within(min(room / 4, _ALWAYS_COPIED))
            cache = BatchCache(
                workload, data, (room if workload.device == CPU else Budget(None, CPU).limit) / 4, deadline
            )
        ranks.require_same((steps, horizon, batch_size, optimizers.rate), "`steps`, `horizon`, `batch_size` and rate")
        size = batch_size or sum(ranks.gather(cache.first.size))
        with ranks.together():
            cache.first.require_one_unit()
            first = _at_most(size, cache.first)
        notes = _notes(workload.model, data, cache.first, optimizers, horizon, ranks)
        progress = stack.enter_context(tqdm(desc="tune", unit=" steps", leave=False, disable=bool(ranks.index) or None))
        try:
            with _out_of_time_together(ranks), workload.state.undo_log.recording():
                traits = measure_traits(workload, first, deadline)
                cache.can_split = traits.can_split
                deadline.check()
                notes += filter(None, [count_note(workload, cache.first)])
            affordable = deadline.seconds / traits.seconds_per_example
            steps = _branch_steps(steps, horizon, size, affordable, cache, ranks)
            # Half of the room is for activations, whose gradients take as much again. A pass cannot be interrupted.
            fitting = min(room / 4 / max(traits.bytes_per_example, 1), affordable / 10)
            largest_pass = max(int(fitting) * traits.can_join, first.size)
            with _out_of_time_together(ranks):
                eval_batches = _evaluation_batches(cache, size, steps, largest_pass, deadline)
            eval_batches = ranks.gather([] if ranks.index else eval_batches)[0]
            with _out_of_time_together(ranks):
                trainer = BranchTrainer(
                    workload,
                    optimizers,
                    weights,
                    cache,
                    traits,
                    clipping,
                    eval_batches,
                    largest_pass,
                    deadline,
                    progress.update,
                )
        except OutOfTime:
            steps = steps or SHORTEST_BRANCH
            result = no_advice(size, optimizers.rate, steps, horizon or 4 * steps, deadline.elapsed, notes)
        else:
            search = BranchSearch(trainer, ranks, size, steps, horizon or 4 * steps, partial(_show_branch, progress))
            search.run()
            result = advice(search, trainer, deadline.elapsed, notes)
        return ranks.gather(result)[0]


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


def _branch_steps(
    given: int | None, horizon: int | None, size: int, affordable: float, cache: BatchCache, ranks: Ranks
) -> int:
    """Choose the length of a branch, and read its data. `affordable` examples can be trained on in the time."""
    most = min(STEPS, horizon or STEPS, *ranks.gather(affordable / (BRANCHES_IN_ALL * size)))
    steps = given or int(max(most, SHORTEST_BRANCH))
    with ranks.together():
        read = cache.read_ahead(_evaluation_examples(size, steps) + steps * size)
    # A slow loader: half of what it gave is held out.
    most = min(ranks.gather(steps if read is None else read // (2 * size)))
    return given or max(min(steps, most), SHORTEST_BRANCH)


def _clipping(clip: float | Clip | None) -> Clip:
    if callable(clip):
        return clip
    if clip is None or not 0 < bound("clip", clip) < math.inf:
        return lambda parameters: None
    return partial(nn.utils.clip_grad_norm_, max_norm=clip)


def _spare_bytes(optimizers: OptimizerSet, budget: Budget, offload: bool) -> float:
    """The bytes that are left for activations and data."""
    weights = sum(parameter.nbytes for parameter in optimizers.parameters)
    average = sum(parameter.numel() * max(parameter.element_size(), 4) for parameter in optimizers.parameters)
    own_state = sum(tensor.nbytes for tensor in optimizers.state.tensors())
    branch = weights + (own_state or 2 * weights)  # its gradients and its optimizer's state
    needed = branch - own_state if offload else branch + 2 * weights + average
    remedy = "Train fewer parameters" if offload else "Pass `offload=True` to keep them off the accelerator"
    budget.require(needed, "The copies of the weights and of the optimizer's state", remedy)
    return budget.limit - needed


def _save_state(stack: ExitStack, workload: Workload, optimizers: OptimizerSet, offload: bool) -> AveragedWeights:
    """Save the model, the gradients and the optimizers. Closing `stack` restores them."""
    stack.enter_context(workload)
    workload.state.reset_with_cloned_buffers()
    stack.enter_context(gradients_set_aside(optimizers.parameters))  # some may be outside the model
    stack.enter_context(optimizers.state.restored_afterwards(offload))
    return AveragedWeights(optimizers.parameters, workload.state.undo_log, offload)


def _evaluation_examples(size: int, steps: int) -> int:
    """How many examples to evaluate on: half as many as a branch trains on, or as many if those are few."""
    return max(min(steps * size // 2, MOST_EVALUATED), min(steps * size, FEWEST_EVALUATED), 4 * size)


def _evaluation_batches(cache: BatchCache, size: int, steps: int, largest_pass: int, deadline: Deadline) -> list[Batch]:
    """The evaluation examples. All sizes use the same batches, since a loss may depend on the batching."""
    examples = _evaluation_examples(size, steps)
    each = min(max(size, examples // 16), 8 * size, largest_pass)
    groups = regrouped(iter(cache.evaluation_batches(examples)), each, cache.can_split)
    eval_batches = [batch for group in groups for batch in joined(group, largest_pass, deadline)]
    return (
        [batch for batch in eval_batches if batch.size > 1]
        if each > 1 and len(eval_batches) < examples / 2
        else eval_batches
    )


def _show_branch(progress: tqdm, request: BranchRequest) -> None:
    progress.set_postfix_str(f"batch size {request.size:,}, rate {request.rate:.2g}")


def _notes(
    model: nn.Module, data: Any, first: Batch, optimizers: OptimizerSet, horizon: int | None, ranks: Ranks
) -> list[str]:
    in_order = isinstance(getattr(getattr(data, "batch_sampler", None), "sampler", None), SequentialSampler)
    scheduled = "The advised rate is a constant one, and your scheduler will overwrite `lr`: build it anew to use it."
    near_zero = "The schedule is near zero now, so the rates before scheduling were taken as yours."
    notes = {
        "The loader does not shuffle, and branches see only its start. If the data is sorted, shuffle it.": in_order,
        "The data looks sorted, and branches read it in its order. Shuffle it, and tune again.": looks_sorted(first),
        scheduled: optimizers.scheduled,
        near_zero: optimizers.uses_initial_rates,
        "Pass `horizon=`, the steps that remain in your run: longer runs take larger batches.": horizon is None,
        "The model is in eval mode, and was trained so. Call `model.train()` if your loop does.": not model.training,
        f"Sizes are over all {ranks.count} ranks, and seconds leave out their communication.": ranks.count > 1,
    }
    return [note for note, applies in notes.items() if applies]
