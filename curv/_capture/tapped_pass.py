"""One forward pass with taps, from which any cotangent can be backpropagated into per-example rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from curv._budget import Budget
from curv._capture.diagnosis import not_finite
from curv._capture.example_norms import ExampleNorms
from curv._capture.general_route import GeneralRoute
from curv._capture.survey import GraphSurvey
from curv._capture.taps import Call, Receiver, Taps
from curv._rows import DenseTerm, Rows, Term, coarsest, working_dtype
from curv._workload import Batch, Cotangent
from curv._workload.inference_path import keeping_inference_paths
from curv._workload.workload import Workload

T = TypeVar("T")
Reducer = Callable[[str, Rows], T]


def _keep(name: str, rows: Rows) -> Any:
    return rows


class TappedPass:
    """Runs the forward pass on construction, and keeps its graph for any number of backward passes.

    `general` is the caller's set of parameters that take the general route. The pass adds those that it finds.
    """

    def __init__(self, workload: Workload, batch: Batch, taps: Taps, general: set[str], budget: Budget) -> None:
        self.workload, self.taps, self.general, self._budget = workload, taps, general, budget
        with taps.active():
            with keeping_inference_paths, workload.trace.recording(batch.size) as self.trace:
                self.evaluation = evaluation = workload.evaluate(batch)
            self.deterministic = evaluation.random_state.is_current()
            self.size, self.objective, self.outputs = batch.size, evaluation.objective, evaluation.outputs
            if not self.objective.value.isfinite().all():
                raise not_finite(workload, evaluation)
            self.objective.require_separable()
        self.cut = self.objective.cut
        self.survey = GraphSurvey(taps, self.cut.edges).counting(self.size)
        self.used = self.survey.used
        general |= self.survey.strays
        dtypes = [tensor.dtype for tensor in (*self.outputs, *workload.parameters.values())]
        self.precision = coarsest(dtypes + [call.output_dtype for call in self.survey.calls])
        self._general_route = GeneralRoute(workload, evaluation, self.precision, self.deterministic)
        self.checked_sq_norms: dict[str, Tensor] = {}  # of the gradient's rows, if the self-check has taken them

    def rows(
        self,
        cotangent: Cotangent,
        reduce: Reducer[T] = _keep,
        names: Collection[str] | None = None,
        watch: Receiver | None = None,
        extra: Mapping[str, Tensor] = {},
        finite: bool = True,
    ) -> dict[str, T]:
        """For each parameter in `names` (default: all), n rows: example i's part of `cotangent` times its Jacobian.

        Args:
            reduce: Called with each parameter's rows as soon as they are complete. Only its result is kept.
            watch: Called with the input and backprops of every layer call.
            extra: (n, P) tensors to add to the rows, by parameter.
            finite: Whether to raise on NaN and infinity in the fast route. If False, the caller must check.
        """
        totals: list[tuple[str, Any]] = []

        def see(call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
            total = sum(t.sum(dtype=working_dtype(backprops.dtype)) for t in (inputs, backprops) if t is not None)
            totals.append((next(iter(call.names.values())), total))
            if watch:
                watch(call, inputs, backprops)

        results = self.fast_rows(cotangent, reduce, names, see if finite else watch, extra)
        self._require_all_finite(totals)
        if general := self._remaining(names, results):
            sizes = [self.workload.parameters[name].numel() for name in general]
            self._budget.require(
                self.size * sum(sizes) * self._rows_of(general[0]).dtype.itemsize,
                f"The dense rows of the parameters that take the general route, such as `{general[0]}`,",
                "Use smaller batches, or leave those parameters out with `params`",
            )
            dense = [self._rows_of(name).dense() for name in general]
            for index, row in enumerate(self._general_rows(cotangent, general, extra)):
                for values, part in zip(dense, row, strict=True):
                    values[index] = part
            self._require_all_finite([(name, values.sum()) for name, values in zip(general, dense, strict=True)])
            for name, values in zip(general, dense, strict=True):
                results[name] = reduce(name, self._rows_of(name, [DenseTerm(values[None, :, :, None])]))
        return self._in_order(results)

    def sq_norms(
        self, cotangent: Cotangent, extra: Mapping[str, Tensor] = {}, known: Mapping[str, Tensor] = {}
    ) -> dict[str, Tensor]:
        """The squared norms (n,) of what `rows` would return, without keeping rows. Those in `known` are reused."""
        norms, fast = dict(known), ExampleNorms()
        self.fast_rows(cotangent, fast.add, self._remaining(None, known), extra=extra, shortcut=fast.add_only_use)
        found = {name: row for names, squares in fast.finish() for name, row in zip(names, squares, strict=True)}
        for name in fast.arrived:  # so that an error names the layer in which a NaN began
            norms[name] = found[name].to(working_dtype(self.workload.parameters[name].dtype), copy=True)
        if general := self._remaining(None, norms):
            each = [[part.square().sum() for part in row] for row in self._general_rows(cotangent, general, extra)]
            norms |= {name: torch.stack(values) for name, *values in zip(general, *each, strict=True)}
        return self._finite_in_order(norms)

    def gradient_rows(
        self, reduce: Reducer[T] = _keep, scale: float = 1, watch: Receiver | None = None
    ) -> dict[str, T]:
        """The rows of `scale` times the per-example gradients, penalties in the loss included."""
        cotangent, penalties = self.gradient()
        if scale != 1:
            cotangent = [part * scale for part in cotangent]
            penalties = {name: rows * scale for name, rows in penalties.items()}
        return self.rows(cotangent, reduce, watch=watch, extra=penalties)

    def weighted_gradient_rows(self, reduce: Reducer[T]) -> dict[str, T]:
        """The rows of each example's part in the mean loss over all batches, up to one constant for them all."""
        return self.gradient_rows(reduce, self.objective.weight / self.size)

    def gradient_sq_norms(self) -> dict[str, Tensor]:
        """The squared norms (n,) of the per-example gradients, from the self-check where it computed them."""
        if len(self.checked_sq_norms) < len(self.workload.parameters):
            return self.sq_norms(*self.gradient(), known=self.checked_sq_norms)
        return self._finite_in_order(self.checked_sq_norms)

    def gradient(self) -> tuple[Cotangent, dict[str, Tensor]]:
        """The cotangent that gives the per-example gradients, and the (n, P) rows that weight penalties add."""
        with self.taps.active():
            cotangent, penalties = (
                self.objective.cotangent(),
                self.objective.penalty_gradients(self.workload.parameters),
            )
        return cotangent, {name: gradient.expand(self.size, -1) for name, gradient in penalties.items()}

    def fast_rows(
        self,
        cotangent: Cotangent,
        reduce: Reducer[T],
        names: Collection[str] | None = None,
        watch: Receiver | None = None,
        extra: Mapping[str, Tensor] = {},
        shortcut: Callable[[Call, Tensor | None, Tensor], bool] | None = None,
    ) -> dict[str, T]:
        """Like `rows`, but only for the parameters on the fast route, and in the order of the backward pass.

        `shortcut` is called for each layer call that is its parameters' only use. If it returns True, no rows are made
        for them.
        """
        wanted = set(self.workload.parameters if names is None else names)
        calls, (cotangent, loss_scale) = self.survey.sites, self._loss_scaled(cotangent)
        calls_left = self.survey.uses.copy()
        only_uses = self.survey.only_uses(wanted - extra.keys()) if shortcut else ()
        terms: dict[str, list[Term]] = defaultdict(list)
        for name, values in extra.items():
            self.require_finite(name, values[0])
            terms[name].append(DenseTerm(values[None, :, :, None]))
        results = {}

        def finish(name: str) -> None:
            results[name] = reduce(name, self._rows_of(name, terms.pop(name, ())))

        def receive(call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
            if loss_scale != 1:
                backprops = backprops.to(working_dtype(backprops.dtype)) / loss_scale
            if watch:
                watch(call, inputs, backprops)
            chosen = [name for name in call.names.values() if name in wanted and name not in self.general]
            if shortcut and call in only_uses and len(chosen) == len(call.names) and shortcut(call, inputs, backprops):
                wanted.difference_update(chosen)
                return
            given = call.terms(inputs, backprops) if chosen and call in calls else {}
            for name in chosen:
                if name not in given:
                    self.general.add(name)
                    continue
                terms[name].append(given[name])
                calls_left[name] -= 1
                if not calls_left[name]:
                    finish(name)

        if any(name in wanted and name not in self.general for name in calls_left) or (calls and watch):
            with self.taps.active(receive):
                self.cut.pull(cotangent, [self.taps.token])
        for name in self._remaining(wanted, results):
            if name not in self.general:
                finish(name)
        return results

    def _loss_scaled(self, cotangent: Cotangent) -> tuple[Cotangent, float]:
        """Loss scaling for float16: the cotangent times a power of two that prevents underflow, and that factor."""
        if self.precision != torch.float16:
            return cotangent, 1
        largest = max((float(part.abs().max()) for part in cotangent if part.numel()), default=0)
        loss_scale = 2.0 ** max(0, -2 - math.frexp(largest)[1])
        return [part.to(working_dtype(part.dtype)) * loss_scale for part in cotangent], loss_scale

    def _general_rows(
        self, cotangent: Cotangent, names: list[str], extra: Mapping[str, Tensor]
    ) -> Iterator[list[Tensor]]:
        parameters = [self.workload.parameters[name] for name in names]
        cotangent, loss_scale = self._loss_scaled(cotangent)
        for index, row in enumerate(self._general_route.gradients(cotangent, parameters, self.taps.active())):
            row = [part.to(working_dtype(part.dtype)) / loss_scale for part in row]
            yield [part + extra[name][index] if name in extra else part for name, part in zip(names, row, strict=True)]

    def _rows_of(self, name: str, terms: Sequence[Term] = ()) -> Rows:
        return Rows.of(self.workload.parameters[name], self.size, terms)

    def _remaining(self, names: Collection[str] | None, done: Collection[str]) -> list[str]:
        return [name for name in self.workload.parameters if name not in done and (names is None or name in names)]

    def _in_order(self, results: dict[str, T]) -> dict[str, T]:
        return {name: results[name] for name in self.workload.parameters if name in results}

    def _finite_in_order(self, norms: dict[str, Tensor]) -> dict[str, Tensor]:
        self._require_all_finite(list(norms.items()))
        return self._in_order(norms)

    def _require_all_finite(self, named: list[tuple[str, Tensor]]) -> None:
        """Checks all tensors with one device sync. The error names the first that has NaN or infinity."""
        if named and not torch.cat([values.flatten() for _, values in named]).isfinite().all():
            for name, values in named:
                self.require_finite(name, values)

    def require_finite(self, name: str, values: Any) -> None:
        if not values.isfinite().all():
            raise not_finite(self.workload, self.evaluation, name)
