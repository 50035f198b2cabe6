"""Runs a tapped forward pass for each batch, with the self-check where it is needed."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import interaction_check, rule_check
from curv._capture.check_cache import SelfCheckCache, SelfCheckResult
from curv._capture.rules import mixes_examples, rule_for
from curv._capture.tapped_pass import TappedPass
from curv._capture.taps import Call, Taps
from curv._errors import CurvError, InteractionError
from curv._torch import storage_of
from curv._tree import tensors_in
from curv._workload.batch import Batch
from curv._workload.parameters import describe
from curv._workload.workload import Workload


def _has_distinct_examples(batch: Batch) -> bool:
    """False for a single example, and for a batch of identical inputs, as used for warm-up."""
    inputs = [tensor for tensor in tensors_in(batch.inputs) if tensor.ndim and tensor.layout == torch.strided]
    main = max(inputs, key=Tensor.numel, default=None)
    return batch.size > 1 and main is not None and (len(main) == 1 or not torch.equal(main[1:], main[:-1]))


def _is_shared_outside_torch(tensor: Tensor) -> bool:
    """Whether its memory is shared with NumPy or the like, whose writes do not change the tensor's version."""
    return bool(storage_of(tensor)) and not tensor.untyped_storage().resizable()


def _with_data_copied(in_step: bool, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Clones a trained layer's data inputs if they may be refilled unnoticed while earlier rows use them.

    A training step may refill any buffer, and a model may refill a NumPy array."""

    def is_at_risk(x: Any) -> bool:
        return isinstance(x, Tensor) and not x.requires_grad and (in_step or _is_shared_outside_torch(x))

    if not any(map(is_at_risk, args)):
        return None
    is_trained = torch.is_grad_enabled() and any(value.requires_grad for value in layer.parameters(recurse=False))
    return tuple(x.clone() if is_trained and is_at_risk(x) else x for x in args)


class Capture:
    """Makes a `TappedPass` of each batch, inside a `with` block. What it has checked carries over to the next block.

    `observe` is called on each tapped layer's output, and its result is stored as `Call.note`.
    """

    def __init__(
        self, workload: Workload, budget: Budget, check: bool = True, observe: Callable[[Tensor], Any] | None = None
    ) -> None:
        self.workload, self.budget, self.check = workload, budget, check
        self.parameters, self.device = workload.parameters, workload.device
        self.general: set[str] = set()  # the parameters that take the general route
        self.relaid: set[str] = set()  # fast-route parameters whose layer had the examples on another axis
        self._observe = observe
        self._checked: set[str] = set()  # the parameters that a checked batch has used
        self._checked_conditions: set[tuple[bool, ...]] = set()  # `Pooling.conditions` of the batches so far
        self._taps: Taps | None = None
        self._check_cache = SelfCheckCache(workload, check)

    def __enter__(self) -> "Capture":
        self.workload.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.workload.__exit__(*error)

    def forget(self) -> None:
        """Discards the routes and checks of earlier batches, so that the next batch is checked again."""
        self.general, self.relaid, self._checked = set(), set(), set()
        self.workload.forget()

    def _install(self) -> Taps:
        """Adds the taps, and hooks that raise in layers which mix examples. The workload removes them on exit."""
        token = torch.zeros((), device=self.device, requires_grad=True)
        taps, cleanup = Taps(self.workload.model, self.parameters, token, self._observe), self.workload.cleanup
        cleanup.callback(taps.remove)
        cleanup.callback(setattr, self, "_taps", None)

        def refuse(name: str, reason: str, layer: nn.Module, args: Any) -> None:
            if taps.enabled:
                raise InteractionError(f"The examples interact in {describe(name, layer)}: {reason}.")

        copy_data = partial(_with_data_copied, bool(self.workload.given_step))
        for name, layer in self.workload.model.named_modules():
            if reason := mixes_examples(layer):
                cleanup.enter_context(layer.register_forward_pre_hook(partial(refuse, name, reason)))
            if rule_for(layer):
                cleanup.enter_context(layer.register_forward_pre_hook(copy_data))
        return taps

    def _tapped(self, batch: Batch) -> TappedPass:
        self._taps = self._taps or self._install()
        return TappedPass(self.workload, batch, self._taps, self.general, self.budget)

    def _rerun(self, tapped: TappedPass) -> TappedPass:
        """Repeats the pass with the same batch and random state."""
        tapped.evaluation.random_state.restore()
        return self._tapped(tapped.evaluation.batch)

    def run(self, batch: Batch, for_norms: bool = False) -> TappedPass:
        """Runs the forward pass, and chooses each parameter's route.

        The self-check runs on the first batch of more than one example, and again when a new parameter is used.
        Interaction is checked on every batch if the code reduces over the batch axis. `for_norms` says that only
        gradient norms will be needed, so the check's backward pass can compute them.
        """
        batch.require_one_unit()
        tapped = self._tapped(batch)
        cached = self._check_cache.get(tapped)
        is_new = self.check and not (self._checked and tapped.used <= self._checked)
        conditions = tuple(tapped.trace.pooling.conditions)
        is_unchecked = not cached and (is_new or conditions not in self._checked_conditions)
        if self.check and (is_unchecked or tapped.trace.pooling.found):
            tapped = self._require_independent(tapped)
        self._checked_conditions.add(conditions)
        if batch.size > 1:
            self._checked |= tapped.used
        if cached and cached.layouts is not None:
            self.general |= cached.general
            for call, owners in zip(tapped.survey.calls, cached.layouts, strict=True):
                call.owners = owners
        else:
            found = self._choose_routes(tapped, is_new, for_norms)
            is_cacheable = is_new or not self.check
            # Identical examples or an all-zero weight can hide a fault, so such a result is not cached.
            if found and is_cacheable and _has_distinct_examples(batch) and not interaction_check.zero_weights(tapped):
                self._check_cache.add(tapped, found)
        self.relaid.update(name for call in tapped.survey.calls if call.owners for name in call.names.values())
        return tapped

    def _require_independent(self, tapped: TappedPass) -> TappedPass:
        """Raises if the examples interact. Returns the pass, or a new one if the outputs' batch axis was misread."""
        rule_check.require_no_hidden_parameters(tapped)
        if tapped.size > 1 and interaction_check.has_shared_output(tapped):
            tapped = self._rerun(tapped)
        try:
            if tapped.size > 1:
                interaction_check.require_independence(tapped)
        except InteractionError as error:
            shapes = (output.shape for output in tapped.outputs)
            is_ambiguous = any(shape[:1] != (tapped.size,) or shape[1:2] == shape[:1] for shape in shapes)
            if is_ambiguous and not isinstance(error, interaction_check.CoupledLoss):
                with suppress(CurvError), self.workload.time_first():
                    tapped = self._rerun(tapped)
                    interaction_check.require_independence(tapped)
                    return tapped
            raise
        return tapped

    def _choose_routes(self, tapped: TappedPass, is_new: bool, for_norms: bool) -> SelfCheckResult | None:
        """Finds which example each position of each call belongs to, and checks the rules against autograd.

        Parameters that fail either step take the general route. Returns the result to cache, or None if some rows were
        all zero, so that the check proved nothing.
        """
        survey = tapped.survey
        unknown_layout = {*survey.unplaced, *(call for call in survey.calls if self.relaid & set(call.names.values()))}
        is_reusable = self._assign_owners(tapped, unknown_layout)
        layout_varies = survey.reorders or tapped.trace.orders or tapped.evaluation.batch.is_packed
        if self.check and (is_new or layout_varies or unknown_layout):
            matches = rule_check.rules_match_autograd(
                tapped, tapped.used - self.general, distinct=layout_varies, with_norms=for_norms
            )
            failed = {name for name, passed in matches.items() if passed is False}
            # A first axis may match the batch size by chance, so look for the real batch axis and retry.
            failed_calls = {call for call in survey.calls if failed & set(call.names.values())}
            if again := failed_calls - unknown_layout:
                is_reusable &= self._assign_owners(tapped, again)
                matches |= rule_check.rules_match_autograd(tapped, failed - self.general, distinct=layout_varies)
            self.general.update(name for name, passed in matches.items() if passed is False)
            if None in matches.values():
                return None
        layouts = tuple(call.owners for call in survey.calls)
        return SelfCheckResult(frozenset(self.general), layouts if is_reusable and not layout_varies else None)

    def _assign_owners(self, tapped: TappedPass, calls: set[Call]) -> bool:
        """Sets `owners` on these calls. Returns whether the result holds for other batches of the same shape.

        It does if each call received nonzero backprops and has its examples along a regular axis.
        """
        ordered = [call for call in tapped.survey.calls if call in calls and set(call.names.values()) - self.general]
        if not ordered:
            return True
        with tapped.taps.active():
            found = tapped.survey.find(tapped.cut, tapped.cut.random(), ordered)
        for call in ordered:
            if (owners := found[call].owners) is None:
                self.general.update(call.names.values())
            else:
                tapped.survey.place(call, owners)
        return all(reached and (owners is None or owners.index is None) for owners, reached in found.values())
