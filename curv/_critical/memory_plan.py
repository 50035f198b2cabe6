"""Fits `critical_batch` to the memory limit: which sums to sketch, and how many examples to hold at once."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from curv._budget import Budget
from curv._capture import MAX_EXACT_ROWS, Capture
from curv._critical.variance_ratio import GROUPS, SKETCH_WIDTH
from curv._planning import Demand, Trial
from curv._rows import working_dtype

MAX_EXAMPLES = 1024  # in one pass, and in one update of the sums
_MOST_WAITING_BYTES = 2**28  # bytes of waiting rows, beyond which more brings no speed


@dataclass(frozen=True)
class SumsPlan:
    """The memory for the groups' sums of gradients, which does not depend on the number of examples."""

    sketched: frozenset[str]
    nbytes: float
    gradient_bytes: float

    @classmethod
    def of(cls, parameters: Mapping[str, Tensor], budget: Budget, preconditioned: bool) -> "SumsPlan":
        sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        gradient = sum(p.numel() * working_dtype(p.dtype).itemsize for p in parameters.values())
        all_fit = budget.fits(3 * 8 * GROUPS * sum(sizes.values()))  # the sums may take a third
        sketched = frozenset(name for name, size in sizes.items() if not all_fit and size > 2 * SKETCH_WIDTH)
        nbytes = 3 * 8 * max(sizes.values()) + 3 * preconditioned * gradient
        for name, size in sizes.items():
            nbytes += 9 * size + 8 * GROUPS * SKETCH_WIDTH if name in sketched else 8 * GROUPS * size
        budget.require(nbytes, f"The sums of {sum(sizes.values()):,} parameters' gradients", "Choose fewer `params`")
        return cls(sketched, nbytes, gradient)


@dataclass(frozen=True)
class StreamPlan:
    """The memory plan of the per-example estimator. The root is V, with H = VᵀV."""

    root_examples: int
    sampled: bool
    sketched: frozenset[str]
    gradient_pass: Demand
    root_pass: Demand  # where all the root's rows are taken
    waiting_bytes: float  # of gradient rows, collected for one update of the sums
    waiting_examples: int

    @classmethod
    def of(cls, trial: Trial, capture: Capture, root_examples: int, preconditioned: bool) -> "StreamPlan":
        """`trial` ran on the longest of the first examples. The root gets fewer examples only if it must."""
        sampled = trial.root_rows > MAX_EXACT_ROWS
        stacks = 1 if sampled else trial.root_rows
        budget, footprints = capture.budget, trial.footprints.values()
        sums = SumsPlan.of(capture.parameters, budget, preconditioned)
        one_pass = trial.pass_bytes() + trial.row_bytes(factored=True)  # these three are for each example
        root_pass = one_pass + 2 * trial.row_bytes(stacks, factored=True)
        kept = [f.kept(stacks, False) for f in footprints]
        root = sum(kept) + max(kept) + 8 * GROUPS * stacks * (len(kept) + 1)

        def needed(examples: int) -> float:
            return sums.nbytes + examples * root + max(3 * root_pass * bool(examples), 6 * one_pass)

        while root_examples > GROUPS and not budget.fits(needed(root_examples)):
            root_examples = max(GROUPS, root_examples // 2)
        budget.require(
            needed(root_examples),
            f"The critical batch size of {sum(f.size for f in footprints):,} parameters",
            "Choose fewer `params`, leave `noise` out with curvature_examples=0",
        )
        held = sums.nbytes + root_examples * root
        spare = budget.limit - held
        projections = 4 * 8 * stacks * root_examples + 1
        return cls(
            root_examples,
            sampled,
            sums.sketched,
            Demand(held, 2 * one_pass),  # the other half is for waiting rows and their products
            Demand(held, root_pass),
            min(spare / 8, _MOST_WAITING_BYTES),
            int(min(MAX_EXAMPLES, max(GROUPS, min(spare / 8, _MOST_WAITING_BYTES) / projections))),
        )
