"""Computes each example's squared gradient norm during one backward pass, for all parameters.

Linear and LayerNorm layers that run once skip their rules and `Rows`, whose many small operations are slow between
large kernels.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curv._capture.rules import is_layer_norm, is_linear, layer_normalised
from curv._capture.taps import Call
from curv._rows import Rows, working_dtype
from curv._rows.precision import without_autocast

_OWN_PARAMETERS = {"weight", "bias"}
_MAX_PAIRS = 2**20  # n·T², up to which the inner products stay in the CPU's cache
_MAX_COPIED = 2**22  # elements that may be copied to change their dtype or layout


@dataclass
class _PendingNorms:
    """Partial results of shape (n,), all of one dtype and device."""

    layers: list[tuple[Call, Tensor, Tensor]] = field(default_factory=list)  # the norms of inputs and backprops
    norms: dict[str, Tensor] = field(default_factory=dict)
    squares: dict[str, Tensor] = field(default_factory=dict)


class ExampleNorms:
    """Call `add` or `add_only_use` during the pass, then `finish`, which batches the last steps over all layers.

    With `rough`, the bias of a Linear layer on sequences reuses the weight's inner products. That saves a pass over the
    backprops, but loses twice as many digits when they cancel.
    """

    def __init__(self, rough: bool = False) -> None:
        self.arrived: list[str] = []  # parameter names, in the order of the backward pass
        self._rough = rough
        self._pending: dict[Hashable, _PendingNorms] = defaultdict(_PendingNorms)

    def add(self, name: str, rows: Rows) -> None:
        self._pending[rows.device, rows.dtype].squares[name] = rows.sq_norms()
        self.arrived.append(name)

    def add_only_use(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> bool:
        """Takes the norms directly from a call that is its parameters' only use. False if the caller must use `add`.

        `inputs` and `backprops` are (n, features) or (n, T, features).
        """
        if inputs is None or call.owners or inputs.layout != torch.strided or inputs.shape[:-1] != backprops.shape[:-1]:
            return False
        if not call.names.keys() <= _OWN_PARAMETERS:  # as after pruning or `weight_norm`
            return False
        dtype, linear = working_dtype(backprops.dtype), is_linear(call.rule)
        pending = self._pending[inputs.device, dtype]
        if linear and inputs.ndim == 2:
            of_inputs = torch.linalg.vector_norm(inputs, dim=1, dtype=dtype)
            pending.layers.append((call, of_inputs, torch.linalg.vector_norm(backprops, dim=1, dtype=dtype)))
        elif inputs.ndim == 3 and linear and "weight" in call.names and _are_short(inputs, backprops, dtype):
            with without_autocast(inputs.device):
                self._add_sequences(pending, call.names, inputs.to(dtype), backprops.to(dtype))
        elif inputs.ndim == 3 and is_layer_norm(call.rule) and call.axes == 2:
            with without_autocast(inputs.device):
                for local, name in call.names.items():
                    parts = backprops if local == "bias" else layer_normalised(call.layer, inputs).mul_(backprops)
                    pending.norms[name] = _norms_of_sums(parts, dtype)
        else:
            return False
        self.arrived += call.names.values()
        return True

    def _add_sequences(
        self, pending: _PendingNorms, names: Mapping[str, str], inputs: Tensor, backprops: Tensor
    ) -> None:
        """‖Σ_t b_t ⊗ a_t‖² = Σ_ts ⟨b_t, b_s⟩⟨a_t, a_s⟩, for inputs a and backprops b of shape (n, T, features)."""
        backprop_products = torch.bmm(backprops, backprops.mT)
        if "bias" in names and self._rough:
            pending.squares[names["bias"]] = backprop_products.sum((1, 2))
        elif "bias" in names:
            pending.norms[names["bias"]] = _norms_of_sums(backprops, backprops.dtype)
        pending.squares[names["weight"]] = torch.bmm(inputs, inputs.mT).mul_(backprop_products).sum((1, 2))

    def finish(self) -> Iterator[tuple[list[str | None], Tensor]]:
        """Yields k parameter names and their squared norms, (k, n). Ignore the rows whose name is None."""
        for pending in self._pending.values():
            calls, inputs, backprops = zip(*pending.layers, strict=True) if pending.layers else ((), (), ())
            if norms := (*inputs, *backprops, *pending.norms.values()):
                squares = torch.stack(norms).square_()
                if count := len(calls):
                    squares[:count].mul_(squares[count : 2 * count])
                names = [call.names.get(local) for local in ("weight", "bias") for call in calls]
                yield [*names, *pending.norms], squares
            if pending.squares:  # pairs that cancel can leave a rounding error below zero
                yield [*pending.squares], torch.stack([*pending.squares.values()]).clamp_min_(0)


def _norms_of_sums(sequences: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.linalg.vector_norm(sequences.sum(1, dtype=dtype), dim=1)


def _are_short(inputs: Tensor, backprops: Tensor, dtype: torch.dtype) -> bool:
    """Whether the T × T inner products of positions cost less than forming the gradients, and need little memory."""
    (examples, length, before), after = inputs.shape, backprops.shape[2]
    copied = sum(side.numel() for side in (inputs, backprops) if side.dtype != dtype or 1 not in side.stride()[1:])
    return length * (before + after) < before * after and examples * length**2 <= _MAX_PAIRS and copied <= _MAX_COPIED
