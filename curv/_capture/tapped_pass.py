"""One tapped forward pass, and the rows of any cotangent through it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from curv._budget import Budget
from curv._capture.diagnosis import not_finite
from curv._capture.general import GeneralRoute
from curv._capture.taps import Call, Receiver, Taps
from curv._rows import DenseTerm, Rows, Term, coarsest, working_dtype
from curv._workload.objective import Cotangent
from curv._workload.workload import Workload

T = TypeVar("T")
Reducer = Callable[[str, Rows], T]


def _keep(name: str, rows: Rows) -> Any:
    return rows


def _tell(receivers: list[Receiver], call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
    for receive in receivers:
        receive(call, inputs, backprops)


class SwitchedTaps:
    """A recorder that is on only inside `active`, so that one model serves tapped and plain graphs."""

    def __init__(self, workload: Workload, observe: Callable[[Tensor], Any] | None) -> None:
        self.token = torch.zeros((), device=workload.device, requires_grad=True)
        self._receivers: list[Receiver] = []
        self.recorder = Taps(workload.model, workload.parameters, partial(_tell, self._receivers), self.token, observe)
        self.recorder.enabled = False

    @contextmanager
    def active(self, *receivers: Receiver) -> Iterator[None]:
        """Also needed around backward passes, in which checkpointed blocks run again."""
        self.recorder.enabled, self._receivers[:] = True, receivers
        try:
            yield
        finally:
            self.recorder.enabled, self._receivers[:] = False, []


class TappedPass:
    """`general` holds the parameters that take the general route; the tapped adds those that it finds."""

    def __init__(self, workload: Workload, batch: Any, taps: SwitchedTaps, general: set[str], budget: Budget) -> None:
        self.workload, self.taps, self.general, self._budget = workload, taps, general, budget
        with taps.active():
            self.evaluation = evaluation = workload.evaluate(batch)
        deterministic = evaluation.random_state.is_current()
        self.size, self.objective, self.outputs = batch.size, evaluation.objective, evaluation.outputs
        if not self.objective.value.isfinite().all():
            raise not_finite(workload, evaluation)
        self.objective.require_separable()
        survey = taps.recorder.survey(self.outputs, self.size)
        self.calls, self.reorders = survey.calls, survey.reorders
        self.used = survey.strays.union(*(call.names.values() for call in self.calls))
        general |= survey.strays
        dtypes = [t.dtype for t in (*self.outputs, *workload.parameters.values())] + [
            c.output_dtype for c in self.calls
        ]
        self.precision = coarsest(dtypes)
        # For comparisons. CUDA may multiply float32 as TF32, which has the mantissa of float16.
        tf32 = workload.device.type == "cuda" and self.precision == torch.float32
        self.resolution = torch.float16 if tf32 else self.precision
        self._general_route = GeneralRoute(workload, evaluation, self.resolution, deterministic)

    def rows(
        self,
        cotangent: Cotangent,
        reduce: Reducer[T] = _keep,
        names: Collection[str] | None = None,
        watch: Receiver | None = None,
        extra: Mapping[str, Tensor] = {},
    ) -> dict[str, T]:
        """One stack of rows for each parameter in `names`, by default all: example i's part of `cotangent`
        times its Jacobian, plus `extra`. `reduce` gets each as soon as it is complete, so that it can be
        freed; `watch` sees every call. NaN and infinity are refused."""

        def see(call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
            total = sum(t.sum(dtype=working_dtype(backprops.dtype)) for t in (inputs, backprops) if t is not None)
            self.require_finite(next(iter(call.names.values())), total)
            if watch:
                watch(call, inputs, backprops)

        results = self.fast_rows(cotangent, reduce, names, see, extra)
        if slow := self._remaining(names, results):
            sizes = [self.workload.parameters[name].numel() for name in slow]
            self._budget.require(
                self.size * sum(sizes) * self._no_rows(slow[0]).dtype.itemsize,
                f"The dense rows of the parameters that take the general route, such as `{slow[0]}`,",
                "Use smaller batches, or leave those parameters out with `params`",
            )
            dense = [self._no_rows(name).dense() for name in slow]
            for index, row in enumerate(self._general_rows(cotangent, slow, extra)):
                for values, part in zip(dense, row, strict=True):
                    values[index] = part
            for name, values in zip(slow, dense, strict=True):
                self.require_finite(name, values.sum())
                results[name] = reduce(name, self._no_rows(name).plus([DenseTerm(values[None, :, :, None])]))
        return self._in_order(results)

    def sq_norms(self, cotangent: Cotangent, extra: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
        """The squared norms of those rows, (n,), without keeping any."""
        norms = self.fast_rows(cotangent, lambda name, rows: rows.sq_norms(), extra=extra)
        if slow := self._remaining(None, norms):
            each = [[part.square().sum() for part in row] for row in self._general_rows(cotangent, slow, extra)]
            norms |= {name: torch.stack(values) for name, *values in zip(slow, *each, strict=True)}
        if not torch.cat(list(norms.values())).isfinite().all():
            for name, values in norms.items():
                self.require_finite(name, values)
        return self._in_order(norms)

    def gradient_rows(
        self, reduce: Reducer[T] = _keep, scale: float = 1, watch: Receiver | None = None
    ) -> dict[str, T]:
        """The rows of `scale` times the per-example gradients, penalties in the loss included."""
        cotangent, direct = self.objective.gradient(), self.objective.direct_gradients(self.workload.parameters)
        if scale != 1:
            cotangent = [part * scale for part in cotangent]
            direct = {name: rows * scale for name, rows in direct.items()}
        return self.rows(cotangent, reduce, watch=watch, extra=direct)

    def gradient_sq_norms(self) -> dict[str, Tensor]:
        return self.sq_norms(self.objective.gradient(), self.objective.direct_gradients(self.workload.parameters))

    def fast_rows(
        self,
        cotangent: Cotangent,
        reduce: Reducer[T],
        names: Collection[str] | None = None,
        watch: Receiver | None = None,
        extra: Mapping[str, Tensor] = {},
    ) -> dict[str, T]:
        """As `rows`, for the parameters that the layer rules cover, in the order of the backward pass."""
        wanted = set(self.workload.parameters if names is None else names)
        calls = set(self.calls)
        awaited = Counter(name for call in calls for name in call.names.values())
        terms: dict[str, list[Term]] = defaultdict(list)
        for name, values in extra.items():
            self.require_finite(name, values[0])
            terms[name].append(DenseTerm(values[None, :, :, None]))
        results = {}

        def finish(name: str) -> None:
            results[name] = reduce(name, self._no_rows(name).plus(terms.pop(name, ())))

        def receive(call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
            if watch:
                watch(call, inputs, backprops)
            chosen = [name for name in call.names.values() if name in wanted and name not in self.general]
            given = call.terms(inputs, backprops) if chosen and call in calls else {}
            for name in chosen:
                if name not in given:
                    self.general.add(name)
                    continue
                terms[name].append(given[name])
                awaited[name] -= 1
                if not awaited[name]:
                    finish(name)

        if calls:
            with self.taps.active(receive):
                torch.autograd.grad(self.outputs, self.taps.token, self._cast(cotangent), True, allow_unused=True)
        for name in self._remaining(names, results):
            if name not in self.general:
                finish(name)
        return results

    def _cast(self, cotangent: Cotangent) -> list[Tensor]:
        return [part.to(output.dtype) for part, output in zip(cotangent, self.outputs, strict=True)]

    def _general_rows(
        self, cotangent: Cotangent, names: list[str], extra: Mapping[str, Tensor]
    ) -> Iterator[list[Tensor]]:
        parameters = [self.workload.parameters[name] for name in names]
        for index, row in enumerate(self._general_route.gradients(cotangent, parameters, self.taps.active())):
            row = [part.to(working_dtype(part.dtype)) for part in row]
            yield [part + extra[name][index] if name in extra else part for name, part in zip(names, row, strict=True)]

    def _no_rows(self, name: str) -> Rows:
        parameter = self.workload.parameters[name]
        return Rows((), 1, self.size, parameter.numel(), working_dtype(parameter.dtype), parameter.device)

    def _remaining(self, names: Collection[str] | None, done: Collection[str]) -> list[str]:
        return [name for name in self.workload.parameters if name not in done and (names is None or name in names)]

    def _in_order(self, results: dict[str, T]) -> dict[str, T]:
        return {name: results[name] for name in self.workload.parameters if name in results}

    def require_finite(self, name: str, values: Any) -> None:
        if not values.isfinite().all():
            raise not_finite(self.workload, self.evaluation, name)
