"""The squared norms of one of the user's backward passes: of each example's gradient, and of their sum."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from curv import _torch
from curv._capture.check import add_up
from curv._capture.rules import is_linear
from curv._capture.survey import Survey
from curv._capture.taps import Call
from curv._monitor.preconditioned import Preconditioned
from curv._monitor.tally import Sums
from curv._monitor.trust import Plan
from curv._monitor.wrappers import local_sq_norm
from curv._optimizers import Divisor
from curv._rows import Rows, Term, coarsest, is_half, pairs, working_dtype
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
        self._vector_layers: dict[torch.device, list[tuple[Call, Tensor, Tensor]]] = defaultdict(list)
        self._only_verified: set[str] = set()

    def receive(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        names = [name for name in call.names.values() if name in self.by_rules]
        if not names:
            return
        if inputs is not None and self._is_plain(call, inputs, backprops, names):
            if inputs.ndim == 2:
                self._vector_layers[inputs.device].append((call, _row_norms(inputs), _row_norms(backprops)))
            else:
                self._add_sequences(call, inputs, backprops)
            if not self._plan.verify:
                return
            self._only_verified.update(names)
        with _without_autocast(backprops.device):
            terms = call.terms(inputs, backprops)
            for name in names:
                self._awaited[name] -= 1
                if name not in terms:
                    self._suspects.setdefault(name, "its layer's rule cannot handle this call")
                    continue
                self._terms[name].append(terms[name])
                if not (self._awaited[name] or self._preconditioned or self._plan.verify):
                    self.of_examples.add([name], self._rows(name).sq_norms().sum())

    def _is_plain(self, call: Call, inputs: Tensor, backprops: Tensor, names: list[str]) -> bool:
        """A Linear layer's only call, on vectors or short sequences, where two sets of inner products say all."""
        if self._preconditioned or call.owners or not is_linear(call.rule):
            return False
        is_alone = len(names) == len(call.names) and all(self._awaited[n] == 1 and n not in self._terms for n in names)
        if not (is_alone and inputs.shape[:-1] == backprops.shape[:-1] and inputs.layout == torch.strided):
            return False
        if inputs.ndim == 3:  # a bias alone needs no products of positions
            return "weight" in call.names and _is_short(inputs.shape, backprops.shape[2])
        return inputs.ndim == 2

    def _add_sequences(self, call: Call, inputs: Tensor, backprops: Tensor) -> None:
        """The bias is a weight whose input is 1, so it needs no second look at the backprops."""
        dtype = working_dtype(backprops.dtype)
        with _without_autocast(backprops.device):
            for of_backprops, of_inputs in pairs.own_pairs(backprops.mT.to(dtype), inputs.mT.to(dtype), dtype):
                for local, name in call.names.items():
                    terms = of_backprops if local == "bias" else of_inputs.mul_(of_backprops)
                    self.of_examples.add([name], terms.sum())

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
                if name not in self._only_verified:
                    of_examples = rows.column_sq_sums() if weighted else rows.sq_norms().sum()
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
                self.of_examples.add([name], self._rows(name).sq_norms().sum())
        self._terms.clear()
        for layers in self._vector_layers.values():
            calls, inputs, backprops = zip(*layers, strict=True)
            squares = torch.stack(inputs + backprops).square_()
            squares[: len(calls)].mul_(squares[len(calls) :])
            names = [call.names.get(local) for local in ("weight", "bias") for call in calls]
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


def _is_short(shape: torch.Size, outputs: int) -> bool:
    """Whether the products of all pairs of positions are less work than the rows, and fit in the CPU's cache."""
    examples, length, inputs = shape
    return length * (inputs + outputs) < inputs * outputs and examples * length**2 <= 2**20


def _row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=1, dtype=working_dtype(matrix.dtype))
