"""The squared norms of one of the user's backward passes: of each example's gradient, and of their sum."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from curv import _torch
from curv._capture.check import add_up
from curv._capture.example_norms import ExampleNorms
from curv._capture.survey import Survey
from curv._capture.taps import Call
from curv._monitor.preconditioned import Preconditioned
from curv._monitor.tally import Sums
from curv._monitor.trust import Plan
from curv._monitor.wrappers import local_sq_norm
from curv._optimizers import Divisor
from curv._rows import Rows, Term, coarsest, is_half
from curv._rows.norms import folded, sq_norm, squares_of

_SMALL = 2**17  # numbers, up to which one float32 sum of squares stays accurate


class BackwardPass:
    """`receive` takes the taps' calls. If `takes_gradients`, `accumulate` takes each parameter's gradient too.

    `divisors` and `excess` are those of `Preconditioned`. A pass that is verified adds up as any other does, so that a
    resumed run gives the same bits."""

    def __init__(
        self,
        survey: Survey,
        plan: Plan,
        divisors: Mapping[str, Divisor],
        excess: float,
        needs_gradients: bool,
        suspects: dict[str, str],
    ) -> None:
        self.of_examples, self.of_pass = Sums(), Sums()
        self._preconditioned = Preconditioned(divisors, excess, self.of_pass, self.of_examples) if divisors else None
        self.needs_gradients = needs_gradients or bool(divisors or plan.by_signs or not plan.by_rules)
        self.takes_gradients = self.needs_gradients or plan.verify
        self._plan, self._suspects, self._leaves = plan, suspects, survey.leaves
        self.by_rules = survey.leaves.keys() - plan.by_signs.keys() - plan.left_out.keys() if plan.by_rules else set()
        self._awaited = Counter(name for call in survey.taps for name in call.names.values())
        self._terms: dict[str, list[Term]] = defaultdict(list)
        self._dtypes = {call.output_dtype for call in survey.taps}
        self._norms = ExampleNorms()
        self._only_verified: set[str] = set()

    def receive(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        names = [name for name in call.names.values() if name in self.by_rules]
        if not names:
            return
        with _without_autocast(backprops.device):
            if self._is_only_use(call, names) and self._norms.add_linear(call, inputs, backprops):
                if not self._plan.verify:
                    return
                self._only_verified.update(names)
            terms = call.terms(inputs, backprops)
            for name in names:
                self._awaited[name] -= 1
                if name not in terms:
                    self._suspects.setdefault(name, "its layer's rule cannot handle this call")
                    continue
                self._terms[name].append(terms[name])
                if not (self._awaited[name] or self._preconditioned or self._plan.verify):
                    self._norms.add(name, self._rows(name))

    def _is_only_use(self, call: Call, names: list[str]) -> bool:
        if self._preconditioned or len(names) < len(call.names):
            return False
        return all(self._awaited[name] == 1 and name not in self._terms for name in names)

    @torch.no_grad()
    def accumulate(self, name: str, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is None:
            return
        plan, weighted = self._plan, self._preconditioned
        with _without_autocast(gradient.device):
            squared = squares_of if weighted else sq_norm
            of_pass, of_examples = squared(gradient), None
            if name in plan.by_signs:
                of_examples = of_pass / plan.examples
                if (signed := plan.pop_signed(name)) is not None:
                    of_examples.add_(squared(signed), alpha=plan.spread_factor)
            elif plan.examples == 1:
                of_examples = of_pass
            elif name in self._terms and (weighted or plan.verify):
                rows = self._rows(name)
                if plan.verify:
                    self._verify(name, rows, gradient)
                if weighted:
                    of_examples = rows.column_sq_sums()
                elif name not in self._only_verified:
                    self._norms.add(name, rows)
            if weighted:
                weighted.add(name, of_pass, of_examples)
            else:
                self.of_pass.add([name], of_pass)
                if of_examples is not None:
                    self.of_examples.add([name], of_examples)

    @torch.no_grad()
    def finish(self) -> None:
        if self._preconditioned:
            self._preconditioned.finish()
        elif not self._plan.verify:
            for name in list(self._terms):  # some of its calls got no backprops
                self._norms.add(name, self._rows(name))
        self._terms.clear()
        for names, squares in self._norms.finish():
            self.of_examples.add(names, squares.sum(1))

    def _rows(self, name: str) -> Rows:
        return Rows.of(self._leaves[name].variable, self._plan.examples, self._terms.pop(name))

    def _verify(self, name: str, rows: Rows, gradient: Tensor) -> None:
        ones = torch.ones(len(rows), device=rows.device)
        precision = coarsest([gradient.dtype, *self._dtypes, torch.float16])  # TF32 products have float16's precision
        if add_up(rows, ones, gradient.to_dense(), precision) is False:
            self._suspects[name] = "its rule's rows do not add up to its gradient"


def held_norms(gradients: Mapping[str, Tensor]) -> Sums:
    """This rank's share of each squared norm. The plain gradients are taken together."""
    sums = Sums()
    groups: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    for name, gradient in gradients.items():
        if type(gradient) is Tensor and not (gradient.is_sparse or gradient.is_complex() or is_half(gradient.dtype)):
            groups[gradient.device, gradient.dtype][name] = gradient if gradient.numel() <= _SMALL else folded(gradient)
        else:
            sums.add([name], local_sq_norm(gradient))
    for group in groups.values():
        sums.add(list(group), torch.stack(list(_torch.norms_of(list(group.values())))).square_())
    return sums


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
