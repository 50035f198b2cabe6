"""The self-check that examples do not interact, in the model or in the loss.

It reruns the model on altered batches. The autograd graph would miss an interaction through a detached value, or before
the first trained layer.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from curv._capture.diagnosis import watch_modules
from curv._capture.general_route import agree, flat_gradients
from curv._capture.tapped_pass import TappedPass
from curv._errors import CurvError, InteractionError, attempt
from curv._graph import graph
from curv._graph.cut import Site, find_owners
from curv._graph.owners import Owners
from curv._torch import shape_of
from curv._tree import map_tensors, tensors_in
from curv._workload import Batch, Objective
from curv._workload.mean_or_sum import named_by_call
from curv._workload.objective import USE_HESSIAN
from curv._workload.parameters import describe
from curv._workload.pooling import PIECES


class CoupledLoss(InteractionError):
    """The examples are independent in the model, but interact in the loss."""


def require_independence(tapped: TappedPass) -> None:
    """Raises if an example's outputs, or the loss's gradient at them, depend on the other examples in the batch."""
    batch, tested = tapped.evaluation.batch, False
    if batch.sources or not batch.is_packed:
        may_cut = tapped.size >= 2 * PIECES and not batch.sources
        if may_cut and pieces_are_conclusive(tapped) and _same_in_pieces(tapped):
            return
        error = None
        with attempt():  # the user's code may not take the altered batch
            error = _find_interaction(tapped, assume_shared=False)
            tested = True
            error = error and _find_interaction(tapped, assume_shared=True) and error
        if error:
            raise error
    if not tested:
        with tapped.evaluation.random_state.replayed():
            tapped.workload.step_objective(batch).require_no_shared_output()
        if batch.is_packed and _packed_inputs_interact(tapped):
            raise InteractionError(
                "The examples interact: an output of one depends on the packed input of others, so per-example "
                "gradients are undefined. Normalise each example apart, or by fixed statistics."
            )


def _packed_inputs_interact(tapped: TappedPass) -> bool:
    """The check for a batch that cannot be indexed, such as packed graphs.

    It alters the largest input that a layer processes row by row, or else an embedding's output.
    """
    workload, batch = tapped.workload, tapped.evaluation.batch
    # A table that all examples share, or an adjacency matrix, does not go through a layer row by row.
    positions = {call.output_shape[:-1] for call in tapped.survey.calls}
    floats = (t for t in tensors_in(batch.inputs) if t.is_floating_point() and not t.is_sparse and t.ndim > 1)
    rows = (tensor for tensor in floats if tensor.shape[:-1] in positions and tensor.shape[-1] != tensor.shape[-2])
    if (main := max(rows, key=Tensor.numel, default=None)) is None:
        return _embedded_inputs_interact(tapped)

    def rerun(values: Tensor) -> Objective:
        inputs = map_tensors(lambda tensor: values if tensor is main else tensor, batch.inputs)
        return workload.replay(tapped.evaluation, replace(batch, inputs=inputs))

    return _rows_interact(tapped, main, rerun, may_be_shared=False)


def _embedded_inputs_interact(tapped: TappedPass) -> bool:
    """Integers cannot be scaled, so this alters the largest output of an embedding instead."""
    workload = tapped.workload
    embeddings = [module for module in workload.model.modules() if isinstance(module, nn.Embedding)]
    outputs: list[Tensor] = []

    def run(hook: Callable[[nn.Module, Any, Tensor], Tensor | None]) -> Objective:
        with ExitStack() as hooks:
            for embedding in embeddings:
                hooks.enter_context(embedding.register_forward_hook(hook))
            return workload.replay(tapped.evaluation, tapped.evaluation.batch)

    if embeddings:
        run(lambda module, args, output: outputs.append(output.detach().clone()))
    if not outputs:
        return False
    chosen, main = max(enumerate(outputs), key=lambda pair: pair[1].numel())

    def rerun(values: Tensor) -> Objective:
        calls = count()
        return run(lambda module, args, output: output - output.detach() + values if next(calls) == chosen else None)

    return _rows_interact(tapped, main, rerun, may_be_shared=True)


def _rows_interact(tapped: TappedPass, main: Tensor, rerun: Callable[[Tensor], Objective], may_be_shared: bool) -> bool:
    """Scales the rows of `main` for half of the examples, and tests whether the others' outputs change.

    Each row's example is found by backpropagation. `rerun` evaluates the batch with other values for `main`.
    """
    workload, batch = tapped.workload, tapped.evaluation.batch

    def shapes_in(objective: Objective) -> list[tuple[int, ...]]:
        return [shape_of(node) for node in graph.walk(objective.cut.edges)]

    with attempt():  # the user's code may not take such inputs
        traced = rerun(main.detach().requires_grad_())
        leaves = (node for node in graph.walk(traced.cut.edges) if graph.kind_of(node) == "AccumulateGrad")
        (leaf,) = (node for node in leaves if type(node.variable) is Tensor and node.variable.shape == main.shape)
        site = Site.of_vectors((leaf, 0), batch.size)
        owners = find_owners(traced.cut, traced.cut.random(), {"inputs": site})["inputs"].owners
        if owners is None:
            return not may_be_shared
        shapes = shapes_in(traced)
        del traced, leaves, leaf, site
        for kept in _halves(batch):
            others = torch.ones(batch.size, device="cpu").index_fill(0, kept, 0)
            values = main.detach().to(workload.device)
            objective = rerun((values + 1.5 * owners.weighted(values, others)).to(main.device).requires_grad_())
            if not tapped.deterministic and shapes_in(objective) != shapes:  # then the random draws differ
                return False
            pairs = zip(objective.output_owners, tapped.objective.output_owners, strict=True)
            outputs = zip(objective.outputs, tapped.outputs, pairs, strict=True)
            if not all(_unchanged(*each, kept, tapped) for each in outputs):
                return True
            del objective, outputs
    return False


def has_shared_output(tapped: TappedPass) -> bool:
    """Whether an output that all examples share, such as a returned parameter, has the batch's length by chance.

    It reruns a batch of another size. If that shows such an output, the workload switches to treating model and loss as
    one training step, and the caller must repeat the pass.
    """
    workload, evaluation = tapped.workload, tapped.evaluation
    if len(tapped.outputs) < 2 or not workload.by_outputs or evaluation.batch.is_packed:
        return False
    few = next(size for size in count(2) if tapped.size % size)
    with attempt():
        workload.replay(evaluation, evaluation.batch.select(torch.arange(few, device="cpu") % tapped.size))
    return not workload.by_outputs


def zero_weights(tapped: TappedPass) -> list[Tensor]:
    """The all-zero weights and gates. An interaction before one shows in its gradient, but not in the outputs."""
    named = {name: value for name, value in tapped.workload.parameters.items() if not name.endswith("bias")}
    starts = torch.stack([value.detach()[(0,) * value.ndim] == 0 for value in named.values()]).tolist() if named else []
    return [value for value, zero in zip(named.values(), starts, strict=True) if zero and not value.any()]


def _loss_may_couple(tapped: TappedPass) -> bool:
    """Whether the loss's gradient must be compared too.

    Not for a known loss of torch's, nor for a training step, whose graph has been checked already and whose divisors
    change with the altered targets.
    """
    return tapped.workload.training_step is None and not named_by_call(tapped.objective)


def pieces_are_conclusive(tapped: TappedPass) -> bool:
    """Whether equal outputs on pieces prove independence. Dropout or an all-zero weight makes them inconclusive."""
    return tapped.deterministic and not zero_weights(tapped)


def by_example(objective: Objective, with_gradients: bool) -> list[Tensor]:
    """The outputs as (n, -1) matrices, followed by the loss's gradients at them if `with_gradients`."""
    slopes = zip(objective.output_owners, objective.gradient(), strict=True) if with_gradients else ()
    share = objective.weight / objective.size if with_gradients else 1
    return objective.outputs_by_example() + [owners.flat(slope) * share for owners, slope in slopes]


def is_reproduced(piece: Objective, expected: Sequence[Tensor], precision: torch.dtype, with_gradients: bool) -> bool:
    """Whether a piece gives `expected`: its rows of the whole batch's `by_example`."""
    if not piece.value.isfinite().all():  # as where a mean divides by its count of targets, and it has none
        return False
    return all(agree(*pair, precision) for pair in zip(by_example(piece, with_gradients), expected, strict=True))


def _same_in_pieces(tapped: TappedPass) -> bool:
    """Whether interleaved pieces of the batch reproduce its outputs. This quick test costs one forward pass."""
    workload, batch, with_gradients = tapped.workload, tapped.evaluation.batch, _loss_may_couple(tapped)
    skips_loss = workload.by_outputs and not with_gradients and len(tapped.outputs) == 1
    with tapped.taps.active():
        whole = by_example(tapped.objective, with_gradients)

    def is_same(span: slice) -> bool:
        nonlocal skips_loss
        piece, expected = batch.select(span), [rows[span] for rows in whole]
        if skips_loss and len(outputs := workload.model_outputs(piece)) == 1:
            return agree(Owners(piece.size).flat(outputs[0]), expected[0], tapped.precision)
        skips_loss = False  # only the loss shows which of several outputs are used
        return is_reproduced(workload.evaluate(piece).objective, expected, tapped.precision, with_gradients)

    with attempt(), tapped.evaluation.random_state.replayed():
        return bool(whole) and all(is_same(slice(start, None, PIECES)) for start in range(PIECES))
    return False


def _may_be_shared(tensor: Tensor, size: int) -> bool:
    """Whether it may be an attention mask or position ids, for a sequence whose length equals the batch size."""
    return tensor.shape == (size, size) or (tensor.shape == (size,) and tensor.tolist() == list(range(size)))


def _by_source(batch: Batch) -> tuple[Tensor, ...]:
    """The example indices of each data source in the batch."""
    return torch.arange(batch.size, device="cpu").split(batch.sources or batch.size)


def _halves(batch: Batch) -> list[Tensor]:
    """Indices of the first half, the second half, and every other example. Each has examples of every source."""
    halves = [
        [half if len(half) else source for half in (*source.tensor_split(2), source[1::2])]
        for source in _by_source(batch)
    ]
    return [torch.cat(parts) for parts in zip(*halves, strict=True)][: 3 if batch.size > 2 else 2]


def _with_others_replaced(batch: Batch, kept: Tensor, assume_shared: bool) -> Batch:
    """Replaces the inputs of the examples that are not in `kept` by copies of those that are. Targets stay."""
    index = []
    for source in _by_source(batch):
        own = kept[torch.isin(kept, source)]
        index.append(own[torch.searchsorted(own, source).clamp_max(len(own) - 1)])  # sorted stays sorted
    inputs = batch.select(torch.cat(index)).inputs
    if assume_shared:
        _, *originals = tensors_in(batch.inputs)
        shared = iter([None, *(tensor if _may_be_shared(tensor, batch.size) else None for tensor in originals)])
        inputs = map_tensors(lambda tensor: tensor if (original := next(shared)) is None else original, inputs)
    return replace(batch, inputs=inputs)


def _unchanged(after: Tensor, before: Tensor, owners: tuple[Owners, Owners], kept: Tensor, tapped: TappedPass) -> bool:
    """Whether the `kept` examples have the same values in both tensors, ignoring a difference in padding."""
    if after.ndim == before.ndim and owners[1].axis_in(before.shape) is not None:  # padding may shrink
        common = tuple(slice(min(sizes)) for sizes in zip(after.shape, before.shape, strict=True))
        after, before = after[common], before[common]
        owners = (min(owners, key=lambda each: each.outer),) * 2
    after, before = (each.flat(tensor.detach())[kept] for each, tensor in zip(owners, (after, before), strict=True))
    width = min(after.shape[1], before.shape[1])
    return agree(after[:, :width], before[:, :width], tapped.precision)


def _same_gradients(tapped: TappedPass, objective: Objective, kept: Tensor) -> bool:
    """Whether the kept examples have the same gradients for the all-zero weights in both passes."""
    zeros, cut = zero_weights(tapped), tapped.cut
    if not zeros or objective.cut.shapes != cut.shapes:
        return True
    seeds = cut.weighted(cut.random(), torch.zeros(tapped.size, device="cpu").index_fill(0, kept, 1))
    after = flat_gradients(objective.cut, seeds, zeros)
    with tapped.taps.active():
        before = flat_gradients(cut, seeds, zeros)
    # As one vector, since a single parameter's gradient can be all rounding.
    return agree(torch.cat(after), torch.cat(before), tapped.precision)


def _find_interaction(tapped: TappedPass, assume_shared: bool) -> CurvError | None:
    """Replaces half of the examples, and returns an error if the others' results change.

    The shapes stay the same, and so do the dropout masks. `assume_shared` leaves inputs that `_may_be_shared` as they
    are.
    """
    with_gradients = _loss_may_couple(tapped)
    with tapped.taps.active():
        slopes = tapped.objective.gradient() if with_gradients else []
    for kept in _halves(tapped.evaluation.batch):
        batch = _with_others_replaced(tapped.evaluation.batch, kept, assume_shared)
        objective = tapped.workload.replay(tapped.evaluation, batch)
        owners = list(zip(objective.output_owners, tapped.objective.output_owners, strict=True))
        outputs = zip(objective.outputs, tapped.outputs, owners, strict=True)
        if not (all(_unchanged(*each, kept, tapped) for each in outputs) and _same_gradients(tapped, objective, kept)):
            return _error_naming_module(tapped, batch, kept)
        outputs = (
            zip(objective.gradient(), slopes, owners, strict=True) if with_gradients else zip((), (), (), strict=True)
        )
        if not all(_unchanged(*each, kept, tapped) for each in outputs):
            return CoupledLoss(
                "The loss couples the examples: its gradient for one depends on the outputs of others, as in "
                f"contrastive, Dice and root-mean-square losses. Compute it for each example apart. {USE_HESSIAN}"
            )
        del objective, outputs  # free this graph before the next is built
    return None


def _error_naming_module(tapped: TappedPass, changed: Batch, kept: Tensor) -> CurvError:
    """An error that names the first module whose output for the `kept` examples differs on the `changed` batch."""

    def record(batch: Batch) -> list[tuple[str, list[Tensor]]]:
        seen: list[Any] = []
        watch_modules(
            tapped.workload,
            tapped.evaluation,
            batch,
            lambda name, module, outputs: seen.append((describe(name, module), [t.clone() for t in outputs])),
        )
        return seen

    def kept_agree(after: Tensor, before: Tensor) -> bool:
        """Whether the kept examples agree along some axis. The batch may be on any, or flattened with another."""
        if after.shape != before.shape or not before.ndim or agree(after, before, tapped.precision):
            return True
        for axis in (axis for axis, size in enumerate(before.shape) if size % tapped.size == 0):
            for sizes, position in (((tapped.size, -1), axis), ((-1, tapped.size), axis + 1)):
                a, b = (tensor.unflatten(axis, sizes).movedim(position, 0) for tensor in (after, before))
                if agree(a[kept], b[kept], tapped.precision):
                    return True
        return all(size % tapped.size for size in before.shape)

    original = record(tapped.evaluation.batch)
    for (name, first), (_, second) in zip(original, record(tapped.evaluation.batch), strict=False):
        if not all(agree(a, b, tapped.precision) for a, b in zip(first, second, strict=True)):
            return CurvError(
                f"The output of {name} changes from one run to the next with the same input and seed, so it cannot "
                "be checked. Draw from torch's global generator and keep state in buffers, or pass `check=False`."
            )
    pairs = zip(original, record(changed), strict=False)
    culprits = (name for (name, before), (_, after) in pairs if not all(map(kept_agree, after, before)))
    return InteractionError(
        f"The examples interact, first in the output of {next(culprits, describe('', tapped.workload.model))}: it "
        "changes for one example when others are replaced, so per-example gradients are undefined. Make it treat "
        "each example apart (try `model.eval()` or `batch_first=True`), with the examples on the first axis."
    )
