"""The squared norms of one of the user's backward passes: of each example's gradient, and of their sum."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from curv._capture.example_norms import ExampleNorms
from curv._capture.rule_check import add_up
from curv._capture.survey import GraphSurvey
from curv._capture.taps import Call
from curv._monitor.gradient_norms import gradient_norms, shortened
from curv._monitor.planner import PassPlan
from curv._monitor.preconditioned import PreconditionedNorms
from curv._monitor.step_norms import NormSums
from curv._optimizers import Divisor
from curv._rows import Rows, Term, coarsest
from curv._rows.norms import squares_of
from curv._rows.precision import without_autocast

_FLOAT16_SPACING = 2.0**-24  # of its subnormal numbers


class PassNorms:
    """Accumulates one pass's squared norms. `receive` gets each layer's inputs and output gradients.

    If `takes_gradients`, the `hooks` get each parameter's gradient too.

    `divisors` and `excess` are those of `PreconditionedNorms`. Verification does not change the order of the
    sums, so that a resumed run gives the same bits."""

    def __init__(
        self,
        survey: GraphSurvey,
        plan: PassPlan,
        divisors: Mapping[str, Divisor],
        excess: float,
        needs_gradients: bool,
        failed_rules: dict[str, str],
        parameters: Mapping[str, Tensor],
    ) -> None:
        self.of_examples, self.of_pass = NormSums(), NormSums()
        self._preconditioned = (
            PreconditionedNorms(divisors, excess, self.of_pass, self.of_examples) if divisors else None
        )
        self.needs_gradients = needs_gradients or bool(divisors or plan.by_signs or not plan.by_rules)
        self.takes_gradients = self.needs_gradients or plan.verify
        self._plan, self._failed_rules, self._leaves = plan, failed_rules, survey.leaves
        self.by_rules = survey.leaves.keys() - plan.by_signs.keys() - plan.left_out.keys() if plan.by_rules else set()
        # A custom Function, such as a reentrant checkpoint, can give a gradient to parameters that the graph lacks.
        hidden = () if plan.by_rules or plan.by_signs else parameters.keys() - survey.leaves.keys()
        self._hidden = {name: value for name, value in parameters.items() if name in hidden and value.requires_grad}
        self.arrivals = Counter[str]()  # of each parameter's gradient
        self._awaited = survey.uses.copy()
        self._only_uses = set() if divisors else survey.only_uses(self.by_rules)
        self._terms: dict[str, list[Term]] = defaultdict(list)
        self._dtypes = {call.output_dtype for call in survey.taps}
        self._norms = ExampleNorms(rough=True)
        self._only_verified: set[str] = set()
        # Parameters whose per-example norms are computed from the total gradient, and the signed pass if there is one.
        self._from_sum = set(parameters if plan.examples == 1 else plan.by_signs)
        self._of_gradients: list[tuple[str, Tensor]] = []
        self._of_signed: list[tuple[str, Tensor]] = []

    def hooks(self) -> Iterator[tuple[Callable[..., RemovableHandle], Callable[..., None]]]:
        """Yields the (register function, hook) pairs to install for the backward pass."""
        if self.takes_gradients:
            for name, node in self._leaves.items():
                yield node.register_prehook, partial(self._accumulate, name)
            for name, parameter in self._hidden.items():
                yield parameter.register_hook, partial(self._accumulate, name)

    def receive(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        if call in self._only_uses and self._norms.add_only_use(call, inputs, backprops):
            if not self._plan.verify:
                return
            self._only_verified.update(call.names.values())
        names = [name for name in call.names.values() if name in self.by_rules]
        if not names:
            return
        with without_autocast(backprops.device):
            terms = call.terms(inputs, backprops)
            for name in names:
                self._awaited[name] -= 1
                if name not in terms:
                    self._failed_rules.setdefault(name, "its layer's rule cannot handle this call")
                    continue
                self._terms[name].append(terms[name])
                if not (self._awaited[name] or self._preconditioned or self._plan.verify):
                    self._norms.add(name, self._rows(name))

    @torch.no_grad()
    def _accumulate(self, name: str, gradients: Tensor | tuple[Tensor | None] | None) -> None:
        if (gradient := gradients[0] if isinstance(gradients, tuple) else gradients) is None:
            return
        self.arrivals[name] += 1
        plan = self._plan
        with without_autocast(gradient.device):
            signed = plan.by_signs.pop(name, None)
            rows = self._rows(name) if name in self._terms and (self._preconditioned or plan.verify) else None
            if rows is not None and plan.verify:
                self._verify(name, rows, gradient)
            if self._preconditioned:
                squares = squares_of(gradient)
                self._preconditioned.add(name, squares, self._example_squares(name, squares, signed, rows))
                return
            self._of_gradients.append((name, shortened(gradient)))
            if signed is not None:
                self._of_signed.append((name, shortened(signed)))
            if rows is not None and name not in self._only_verified:
                self._norms.add(name, rows)

    def _example_squares(self, name: str, squares: Tensor, signed: Tensor | None, rows: Rows | None) -> Tensor | None:
        """The squared per-example gradients, summed over examples. `squares` is the squared total gradient."""
        if name not in self._from_sum:
            return None if rows is None else rows.column_sq_sums()
        of_mean = squares / self._plan.examples
        return of_mean if signed is None else of_mean.add_(squares_of(signed), alpha=self._plan.spread_factor)

    def finish(self) -> None:
        if self._preconditioned:
            self._preconditioned.finish()
        elif not self._plan.verify:
            for name in list(self._terms):  # some of its calls got no backprops
                self._norms.add(name, self._rows(name))
        self._terms.clear()
        for names, squares in self._norms.finish():
            self.of_examples.add(names, squares.sum(1))
        if self._of_gradients:
            self.of_pass.extend(gradient_norms(self._of_gradients))
            if self._from_sum:
                self.of_examples.extend(self.of_pass.scaled(self._from_sum, 1 / self._plan.examples))
        if self._of_signed:
            self.of_examples.extend(gradient_norms(self._of_signed).scaled(self._from_sum, self._plan.spread_factor))

    def _rows(self, name: str) -> Rows:
        return Rows.of(self._leaves[name].variable, self._plan.examples, self._terms.pop(name))

    def _verify(self, name: str, rows: Rows, gradient: Tensor) -> None:
        ones = torch.ones(len(rows), device=rows.device)
        precision = coarsest([gradient.dtype, *self._dtypes, torch.float16])  # TF32 products have float16's precision
        agrees = partial(add_up, rows, ones, gradient := gradient.to_dense(), precision)
        verdict = agrees()
        if verdict is False and torch.float16 in {gradient.dtype, *self._dtypes}:
            # Without a loss scale, each call's gradient may be subnormal, and then its rounding error is absolute.
            total, rounding = rows.rmatvec(ones.to(rows.dtype)), _FLOAT16_SPACING * len(rows.terms)
            verdict = agrees(total + (gradient.flatten() - total).clamp(-rounding, rounding))
        if verdict is False:
            self._failed_rules[name] = "its rule's rows do not add up to its gradient"
