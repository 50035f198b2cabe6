"""Planning `critical_batch` from a trial on two examples: what to sketch, and how much to hold at once."""

from dataclasses import dataclass

from curv._budget import Budget
from curv._capture import MAX_EXACT_ROWS
from curv._critical.variance_ratio import GROUPS, SKETCH_WIDTH
from curv._planning import Demand, Trial

MAX_EXAMPLES = 1024  # in one pass, and in one update of the sums
_PLENTY = 2**28  # bytes of waiting rows, beyond which more brings no speed


@dataclass(frozen=True)
class StreamPlan:
    root_examples: int
    sampled: bool
    sketched: frozenset[str]
    gradient_pass: Demand
    root_pass: Demand  # where all the root's rows are taken
    waiting_bytes: float  # of gradient rows, collected for one update of the sums
    waiting_examples: int

    @classmethod
    def of(cls, trial: Trial, root_examples: int, budget: Budget, preconditioned: bool) -> "StreamPlan":
        """`trial` ran on the longest of the first examples. The root gets fewer examples only if it must."""
        sampled = trial.root_rows > MAX_EXACT_ROWS
        stacks = 1 if sampled else trial.root_rows
        footprints = trial.footprints.values()
        size, largest = sum(f.size for f in footprints), max(f.size for f in footprints)

        sketched: frozenset[str] = frozenset()
        if not budget.fits(3 * 8 * GROUPS * size):  # the sums may take a third
            sketched = frozenset(name for name, f in trial.footprints.items() if f.size > 2 * SKETCH_WIDTH)
        fixed = 3 * 8 * largest + 3 * preconditioned * trial.gradient_bytes
        for name, f in trial.footprints.items():
            fixed += 9 * f.size + 8 * GROUPS * SKETCH_WIDTH if name in sketched else 8 * GROUPS * f.size

        one_pass = trial.pass_bytes() + trial.row_bytes(factored=True)  # these three are for each example
        root_pass = one_pass + 2 * trial.row_bytes(stacks, factored=True)
        kept = [f.kept(stacks, False) for f in footprints]
        root = sum(kept) + max(kept) + 8 * GROUPS * stacks * (len(kept) + 1)

        def needed(examples: int) -> float:
            return fixed + examples * root + max(3 * root_pass * bool(examples), 6 * one_pass)

        while root_examples > GROUPS and not budget.fits(needed(root_examples)):
            root_examples = max(GROUPS, root_examples // 2)
        budget.require(
            needed(root_examples),
            f"The critical batch size of {size:,} parameters",
            "Choose fewer `params`, leave `noise` out with curvature_examples=0",
        )
        held = fixed + root_examples * root
        spare = budget.limit - held
        projections = 4 * 8 * stacks * root_examples + 1
        return cls(
            root_examples,
            sampled,
            sketched,
            Demand(held, 2 * one_pass),  # the other half is for waiting rows and their products
            Demand(held, root_pass),
            min(spare / 8, _PLENTY),
            int(min(MAX_EXAMPLES, max(GROUPS, min(spare / 8, _PLENTY) / projections))),
        )
