"""The way in: self-checked tapped passes of a workload, batch after batch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import check, interaction
from curv._capture.rules import mixes_examples, rule_for
from curv._capture.tapped_pass import TappedPass
from curv._capture.taps import Call, Taps
from curv._capture.verdicts import Verdict, Verdicts
from curv._errors import CurvError, InteractionError
from curv._tree import tensors_in
from curv._workload.batch import Batch
from curv._workload.parameters import describe
from curv._workload.workload import Workload


def _differ(batch: Batch) -> bool:
    """False for a single example, and for the constant inputs of a warm-up."""
    inputs = [tensor for tensor in tensors_in(batch.inputs) if tensor.ndim and tensor.layout == torch.strided]
    main = max(inputs, key=Tensor.numel, default=None)
    return batch.size > 1 and main is not None and (len(main) == 1 or not torch.equal(main[1:], main[:-1]))


def _with_data_copied(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step may keep its data in a buffer that it fills anew in each pass, while earlier rows and graphs live on."""
    is_trained = torch.is_grad_enabled() and any(value.requires_grad for value in layer.parameters(recurse=False))
    return tuple(x.clone() if is_trained and isinstance(x, Tensor) and not x.requires_grad else x for x in args)


class Capture:
    """Runs while its workload is open. It remembers what it has checked from one `with` to the next."""

    def __init__(
        self, workload: Workload, budget: Budget, check: bool = True, observe: Callable[[Tensor], Any] | None = None
    ) -> None:
        self.workload, self.budget, self.check = workload, budget, check
        self.parameters, self.device = workload.parameters, workload.device
        self.general: set[str] = set()  # the parameters that take the general route
        self.relaid: set[str] = set()  # those on the fast route whose layer has not always had the examples first
        self._observe = observe
        self._checked: set[str] = set()
        self._conditions: set[tuple[bool, ...]] = set()  # under which the examples were found not to interact
        self._taps: Taps | None = None
        self._verdicts = Verdicts(workload, check)

    def __enter__(self) -> "Capture":
        self.workload.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.workload.__exit__(*error)

    def forget(self) -> None:
        """Drop what the batches so far have shown, so that the next is checked."""
        self.general, self.relaid, self._checked = set(), set(), set()
        self.workload.forget()

    def _install(self) -> Taps:
        token = torch.zeros((), device=self.device, requires_grad=True)
        taps, cleanup = Taps(self.workload.model, self.parameters, token, self._observe), self.workload.cleanup
        cleanup.callback(taps.remove)
        cleanup.callback(setattr, self, "_taps", None)

        def refuse(name: str, reason: str, layer: nn.Module, args: Any) -> None:
            if taps.enabled:
                raise InteractionError(f"The examples interact in {describe(name, layer)}: {reason}.")

        for name, layer in self.workload.model.named_modules():
            if reason := mixes_examples(layer):
                cleanup.enter_context(layer.register_forward_pre_hook(partial(refuse, name, reason)))
            if self.workload.given_step and rule_for(layer):
                cleanup.enter_context(layer.register_forward_pre_hook(_with_data_copied))
        return taps

    def _tapped(self, batch: Batch) -> TappedPass:
        self._taps = self._taps or self._install()
        return TappedPass(self.workload, batch, self._taps, self.general, self.budget)

    def _again(self, tapped: TappedPass) -> TappedPass:
        tapped.evaluation.random_state.restore()
        return self._tapped(tapped.evaluation.batch)

    def run(self, batch: Batch, for_norms: bool = False) -> TappedPass:
        """Checked on the first batch of more than one example, and whenever a further parameter is used.
        Interaction is checked on each batch if the pass pools the examples.

        `for_norms` says that only the gradients' norms will be asked for, which the check can take on its way."""
        tapped = self._tapped(batch)
        verdict = self._verdicts.get(tapped)
        is_new = self.check and not (self._checked and tapped.used <= self._checked)
        conditions = tuple(tapped.trace.pooling.conditions)
        is_unproved = tapped.trace.pooling.found or (not verdict and (is_new or conditions not in self._conditions))
        if self.check and is_unproved:
            tapped = self._independent(tapped)
        self._conditions.add(conditions)
        if batch.size > 1:
            self._checked |= tapped.used
        if verdict and verdict.layouts is not None:
            self.general |= verdict.general
            for call, owners in zip(tapped.survey.calls, verdict.layouts, strict=True):
                call.owners = owners
        else:
            found = self._route(tapped, is_new, for_norms)
            # With equal examples, or behind a weight of zero, the check has seen too little to be kept.
            if found and (is_new or not self.check) and _differ(batch) and not interaction.hiding_parameters(tapped):
                self._verdicts.add(tapped, found)
        self.relaid.update(name for call in tapped.survey.calls if call.owners for name in call.names.values())
        return tapped

    def _independent(self, tapped: TappedPass) -> TappedPass:
        """The pass, once its examples are known not to interact; or another, if the outputs' shapes misled."""
        check.require_visible(tapped)
        if tapped.size > 1 and interaction.has_shared_output(tapped):
            tapped = self._again(tapped)
        try:
            if tapped.size > 1:
                interaction.require_independence(tapped)
        except InteractionError as error:
            shapes = (output.shape for output in tapped.outputs)
            is_ambiguous = any(shape[:1] != (tapped.size,) or shape[1:2] == shape[:1] for shape in shapes)
            if is_ambiguous and not isinstance(error, interaction.CoupledLoss):
                with suppress(CurvError), self.workload.time_first():
                    tapped = self._again(tapped)
                    interaction.require_independence(tapped)
                    return tapped
            raise
        return tapped

    def _route(self, tapped: TappedPass, is_new: bool, for_norms: bool) -> Verdict | None:
        """Give each call its owners, or its parameters the general route. None if some rows were all zero."""
        survey = tapped.survey
        doubtful = {*survey.unplaced, *(call for call in survey.calls if self.relaid & set(call.names.values()))}
        lasting = self._place(tapped, doubtful)
        varies = survey.reorders or tapped.trace.orders or tapped.evaluation.batch.is_packed
        if self.check and (is_new or varies or doubtful):
            verdicts = check.row_verdicts(tapped, tapped.used - self.general, distinct=varies, with_norms=for_norms)
            failed = {name for name, passed in verdicts.items() if passed is False}
            # A first axis can be as long as the batch by chance.
            if again := {call for call in survey.calls if call not in doubtful and failed & set(call.names.values())}:
                lasting &= self._place(tapped, again)
                verdicts |= check.row_verdicts(tapped, failed - self.general, distinct=varies)
            self.general.update(name for name, passed in verdicts.items() if passed is False)
            if None in verdicts.values():
                return None
        layouts = tuple(call.owners for call in survey.calls)
        return Verdict(frozenset(self.general), layouts if lasting and not varies else None)

    def _place(self, tapped: TappedPass, calls: set[Call]) -> bool:
        """Returns whether each call had backprops to judge by, and a regular layout."""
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
