"""Planning `critical_batch` from a trial on two examples: what to sketch, and how much to hold at once."""

from dataclasses import dataclass

from curv._budget import Budget
from curv._capture import MAX_EXACT_ROWS
from curv._critical.variance_ratio import GROUPS, SKETCH_WIDTH
from curv._errors import MemoryLimitError
from curv._planning.trial import Trial, volume
from curv._workload import Batch

_MAX_EXAMPLES = 1024  # in one pass, and in one update of the sums
_PLENTY = 2**28  # bytes of waiting rows, beyond which more brings no speed


@dataclass(frozen=True)
class StreamPlan:
    root_examples: int
    sampled: bool
    splittable: bool
    sketched: frozenset[str]
    pass_volume: float  # of the inputs of one forward pass
    root_volume: float  # the same, where all the root's rows are taken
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
        fixed = 3 * 8 * largest + 3 * preconditioned * sum(f.dense for f in footprints)
        for name, f in trial.footprints.items():
            fixed += 9 * f.size + 8 * GROUPS * SKETCH_WIDTH if name in sketched else 8 * GROUPS * f.size

        # For each example. The self-check holds a second graph and a backward pass.
        one_pass = 3 * trial.graph_bytes + sum(f.kept(1, True) for f in footprints)
        root_pass = one_pass + 2 * sum(f.kept(stacks, True) for f in footprints)
        kept = [f.kept(stacks, False) for f in footprints]
        root = sum(kept) + max(kept) + 8 * GROUPS * stacks * (len(kept) + 1)

        def needed(examples: int) -> float:
            return fixed + examples * root + 4 * (root_pass if examples else one_pass)

        while root_examples > GROUPS and not budget.fits(needed(root_examples)):
            root_examples = max(GROUPS, root_examples // 2)
        budget.require(
            needed(root_examples),
            f"The critical batch size of {size:,} parameters",
            "Choose fewer `params`, leave `noise` out with curvature_examples=0",
        )
        spare = budget.limit - fixed - root_examples * root
        projections = 4 * 8 * stacks * root_examples + 1
        return cls(
            root_examples,
            sampled,
            trial.splittable,
            sketched,
            spare / 2 / one_pass * trial.volume,
            spare / root_pass * trial.volume,
            min(spare / 8, _PLENTY),
            int(min(_MAX_EXAMPLES, max(GROUPS, min(spare / 8, _PLENTY) / projections))),
        )

    def pieces(self, batch: Batch, for_root: bool = False) -> list[Batch]:
        """Cut evenly, and leave no example alone: a `squeeze()` in the model would drop its batch axis."""
        fitting = (self.root_volume if for_root else self.pass_volume) * batch.size / volume(batch)
        if not self.splittable:
            if fitting < batch.size:
                raise MemoryLimitError(
                    f"About {int(fitting)} examples fit in memory, and this model or loss does not let us split a "
                    f"batch of {batch.size}. Pass smaller batches, or raise `memory_limit`."
                )
            return [batch]
        count = min(-(-batch.size // int(min(max(fitting, 2), _MAX_EXAMPLES))), batch.size // 2)
        if count <= 1:
            return [batch]
        return [batch.select(slice(k * batch.size // count, (k + 1) * batch.size // count)) for k in range(count)]
