"""The squared norms of one of the user's backward passes: of each example's gradient, and of their sum."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from curv import _torch
from curv._capture.check import add_up
from curv._capture.rules import is_linear
from curv._capture.survey import Survey
from curv._capture.taps import Call
from curv._monitor.tally import Sums
from curv._monitor.trust import Plan
from curv._monitor.wrappers import local_sq_norm
from curv._rows import Rows, Term, coarsest, is_half, working_dtype
from curv._rows.norms import sq_norm

_SMALL = 2**17  # numbers, up to which one float32 sum of squares stays accurate
Weights = Callable[[str, Tensor], Tensor | None]  # from a parameter's gradient to its D^-½


class BackwardPass:
    """`receive` takes the taps' calls. If `takes_gradients`, `accumulate` takes each parameter's gradient too.

    A pass that is verified adds up as any other does, so that a resumed run gives the same bits."""

    def __init__(
        self, survey: Survey, plan: Plan, weights: Weights | None, needs_gradients: bool, suspects: dict[str, str]
    ) -> None:
        self.of_examples, self.of_pass = Sums(), Sums()
        self.needs_gradients = needs_gradients or bool(weights or plan.by_signs or not plan.by_rules)
        self.takes_gradients = self.needs_gradients or plan.verify
        self._plan, self._weights, self._suspects, self._leaves = plan, weights, suspects, survey.leaves
        self.by_rules = survey.leaves.keys() - plan.by_signs.keys() - plan.left_out.keys() if plan.by_rules else set()
        self._awaited = Counter(name for call in survey.taps for name in call.names.values())
        self._terms: dict[str, list[Term]] = defaultdict(list)
        self._dtypes = {call.output_dtype for call in survey.taps}
        self._plain_layers: list[tuple[Call, Tensor, Tensor]] = []
        self._only_verified: set[str] = set()

    def receive(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        names = [name for name in call.names.values() if name in self.by_rules]
        if not names:
            return
        if inputs is not None and self._is_plain(call, inputs, backprops, names):
            if inputs.ndim == 2:
                self._plain_layers.append((call, _row_norms(inputs), _row_norms(backprops)))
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
                if not (self._awaited[name] or self._weights or self._plan.verify):
                    self.of_examples.add([name], _sum_of_squares(self._rows(name), None))

    def _is_plain(self, call: Call, inputs: Tensor, backprops: Tensor, names: list[str]) -> bool:
        """A Linear layer's only call, on vectors or short sequences, where two sets of inner products say all."""
        if self._weights or call.owners or not is_linear(call.rule):
            return False
        is_alone = len(names) == len(call.names) and all(self._awaited[n] == 1 and n not in self._terms for n in names)
        if not (is_alone and inputs.shape[:-1] == backprops.shape[:-1] and inputs.layout == torch.strided):
            return False
        return inputs.ndim == 2 or (inputs.ndim == 3 and _is_short(inputs.shape, backprops.shape[2]))

    def _add_sequences(self, call: Call, inputs: Tensor, backprops: Tensor) -> None:
        """The bias is a weight whose input is 1, so it needs no second look at the backprops."""
        with _without_autocast(backprops.device):
            inputs, backprops = (side.to(working_dtype(side.dtype)) for side in (inputs, backprops))
            products = backprops.bmm(backprops.mT)
            for local, name in call.names.items():
                terms = products if local == "bias" else inputs.bmm(inputs.mT).mul_(products)
                self.of_examples.add([name], terms.sum().clamp_min_(0))

    @torch.no_grad()
    def accumulate(self, name: str, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is None:
            return
        plan = self._plan
        with _without_autocast(gradient.device):
            weights = self._weights(name, gradient) if self._weights else None
            self.of_pass.add([name], of_pass := _weighted_sq_norm(gradient, weights))
            if name in plan.by_signs:
                signed = plan.by_signs.pop(name)
                spread = 0 if signed is None else _weighted_sq_norm(signed, weights)
                self.of_examples.add([name], of_pass / plan.examples + spread)
            elif plan.examples == 1:
                self.of_examples.add([name], of_pass)
            elif name in self._terms and (self._weights or plan.verify):
                rows = self._rows(name)
                if plan.verify:
                    self._verify(name, rows, gradient)
                if name not in self._only_verified:
                    self.of_examples.add([name], _sum_of_squares(rows, weights))

    @torch.no_grad()
    def finish(self) -> None:
        for name in list(self._terms):  # some of its calls got no backprops
            if self._weights or self._plan.verify:
                del self._terms[name]
            else:
                self.of_examples.add([name], _sum_of_squares(self._rows(name), None))
        for device in {inputs.device for _, inputs, _ in self._plain_layers}:
            layers = [layer for layer in self._plain_layers if layer[1].device == device]
            inputs, backprops = (torch.stack([layer[side] for layer in layers]).square_() for side in (1, 2))  # type: ignore[misc]
            for local, sums in (("weight", (inputs * backprops).sum(1)), ("bias", backprops.sum(1))):
                present = [index for index, (call, _, _) in enumerate(layers) if local in call.names]
                chosen = sums if len(present) == len(layers) else sums[present]
                self.of_examples.add([layers[index][0].names[local] for index in present], chosen)

    def _rows(self, name: str) -> Rows:
        return Rows.of(self._leaves[name].variable, self._plan.examples, self._terms.pop(name))

    def _verify(self, name: str, rows: Rows, gradient: Tensor) -> None:
        ones = torch.ones(len(rows), device=rows.device)
        precision = coarsest([gradient.dtype, *self._dtypes, torch.float16])  # TF32 products have float16's precision
        if add_up(rows, ones, gradient.to_dense(), precision) is False:
            self._suspects[name] = "its rule's rows do not add up to its gradient"


def held_norms(gradients: Mapping[str, Tensor]) -> Sums:
    """This rank's share of each squared norm. The small gradients are taken together."""
    sums, groups = Sums(), defaultdict(list)
    for name, gradient in gradients.items():
        if (
            type(gradient) is Tensor
            and gradient.numel() <= _SMALL
            and not (gradient.is_sparse or is_half(gradient.dtype))
        ):
            groups[gradient.device, gradient.dtype].append(name)
        else:
            sums.add([name], local_sq_norm(gradient))
    for names in groups.values():
        sums.add(names, torch.stack(list(_torch.norms_of([gradients[name] for name in names]))).square_())
    return sums


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def _is_short(shape: torch.Size, outputs: int) -> bool:
    """Whether the products of all pairs of positions are less work than the rows, and fit in the CPU's cache."""
    examples, length, inputs = shape
    return length * (inputs + outputs) < inputs * outputs and examples * length**2 <= 2**20


def _row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=1, dtype=working_dtype(matrix.dtype))


def _weighted_sq_norm(gradient: Tensor, weights: Tensor | None) -> Tensor:
    return sq_norm(gradient if weights is None else gradient * weights)


def _sum_of_squares(rows: Rows, weights: Tensor | None) -> Tensor:
    if weights is not None:
        return rows.column_sq_sums().mul_(weights.flatten()).mul_(weights.flatten()).sum()
    return rows.sq_norms().sum()
