"""Chooses how each backward pass is measured, and caches which axis of each layer's input holds the examples."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curv._monitor.live_check import BatchLayout, LiveGraph
from curv._monitor.reruns import obstacle_to_rerun, rerunning
from curv._torch import gradient_hooks

_RECHECK_STEPS = 100
_MOST_LAYOUTS = 32
_UNSAFE = "it takes extra backward passes to tell the examples apart, and {}"
_LEARNED_WEIGHT = "it scales a loss that is already averaged"


@dataclass
class PassPlan:
    """How one backward pass is measured. A parameter in neither `by_signs` nor `left_out` goes by its layer's rule."""

    examples: int
    interaction: str = ""  # why the examples have no gradients of their own
    by_signs: dict[str, Tensor | None] = field(default_factory=dict)  # Σ ±cᵢ
    left_out: dict[str, str] = field(default_factory=dict)
    verify: bool = False  # whether to test that the rules' rows add up to the gradient

    @property
    def by_rules(self) -> bool:
        return not self.interaction and self.examples > 1

    @property
    def spread_factor(self) -> float:
        """With m of n signs ±1, and their sum zero, Σ‖cᵢ − c̄‖² = (n − 1) / m · E‖Σ ±cᵢ‖²."""
        return (self.examples - 1) / (self.examples // 2 * 2)


@dataclass
class Planner:
    """Makes a `PassPlan` for each backward pass. It repeats the self-check only when the graph is new, or due."""

    ranks: int = 1
    failed_rules: dict[str, str] = field(default_factory=dict)  # parameters whose rule has failed, with the reason
    interaction: str = ""  # found by a probe
    steps: int = 0
    wants_lineage: bool = True  # whether the next forward pass is likely to be checked, or backpropagated with signs
    has_several_units: bool = False  # whether the last step had whole micro-batches or ranks to compare
    _layouts: dict[Hashable, BatchLayout] = field(default_factory=dict)
    _verified: set[Hashable] = field(default_factory=set)
    _generator: torch.Generator = field(default_factory=torch.Generator)

    def __post_init__(self) -> None:
        self.has_several_units = self.ranks > 1
        self._generator.manual_seed(torch.distributed.get_rank() if self.ranks > 1 else 0)

    def end_step(self, units: int, finite: bool) -> None:
        """Keep the step's layouts only if its gradients were finite. `units` counts its backward passes."""
        self.steps, self.has_several_units = self.steps + 1, units > 1 or self.ranks > 1
        if self.steps % _RECHECK_STEPS == 0 or not (finite or self._verified):
            self._layouts.clear()
            self._verified.clear()
            self.wants_lineage = True
        elif finite:
            self._verified.update(self._layouts)
        for key in self._layouts.keys() - self._verified:
            del self._layouts[key]

    def plan(self, live: LiveGraph, parameters: Mapping[str, Tensor]) -> PassPlan:
        """Runs whatever extra backward passes the graph needs, and gives each call its owners."""
        survey, batches = live.survey, live.batches
        mixing = max(batch.mixing for batch in batches)
        reason = f"{mixing} mixes the examples of a batch" if mixing else self.interaction
        if skip_reason := max(batch.skip_reason for batch in batches):
            return self._by_micro_batch(live, skip_reason)
        if live.examples < 2 or (reason and (self.has_several_units or not mixing)):
            return self._by_micro_batch(live, reason)
        if obstacle := max(batch.obstacle for batch in batches):
            return self._by_micro_batch(live, _UNSAFE.format(obstacle))
        live.count(live.examples)
        # An axis of length 1 hides which side of the examples it is flattened on.
        key = survey.structure, len(batches), mixing, batches[0].single_axes
        layout = self._layouts.get(key)
        owners = layout.owners(survey.calls, live.examples) if layout and not layout.interaction else None
        is_known = layout is not None and bool(layout.interaction or owners is not None)
        if layout and is_known:
            live.owners = owners or []
            if layout.interaction or not (reason or layout.normalised or self._needs_rerun(live)):
                self.wants_lineage = False
                return self._with_owners(live, PassPlan(live.examples, layout.interaction))
        if obstacle := obstacle_to_rerun(live.nodes, live.device):
            plan = self._by_micro_batch(live, _UNSAFE.format(obstacle))
            self.wants_lineage = not self.steps  # some obstacles, such as DDP's static graph, last one step
            return plan
        with rerunning(live.device):
            if not (layout and is_known):
                layout = self._checked(live, key)
            plan = PassPlan(live.examples, layout.interaction, verify=not is_known)
            if not layout.interaction:
                plan.interaction = reason or ("a batch norm mixes the examples" if layout.normalised else "")
                self._add_signs(live, layout, plan, parameters)
        self.wants_lineage = bool(plan.by_signs) or key not in self._layouts
        return self._with_owners(live, plan)

    def _by_micro_batch(self, live: LiveGraph, reason: str) -> PassPlan:
        """Only the norm of the pass's own gradient is taken, to compare with other micro-batches and ranks."""
        self.wants_lineage = False
        return PassPlan(live.examples, reason)

    def _needs_rerun(self, live: LiveGraph) -> bool:
        """Whether some parameter needs the signed pass, or has a hook whose effect the rules cannot see."""
        leaves = live.survey.leaves.values()
        return bool(self._names_by_signs(live)) or any(gradient_hooks(leaf.variable) for leaf in leaves)

    def _checked(self, live: LiveGraph, key: Hashable) -> BatchLayout:
        layout = live.check()
        self._layouts.pop(key, None)
        self._verified.discard(key)
        # Without the lineage, a table that all examples share cannot be told from their data.
        is_sure = not layout.interaction or all(batch.has_lineage for batch in live.batches)
        if layout.reusable and is_sure and len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[key] = layout
        return layout

    def _names_by_signs(self, live: LiveGraph) -> set[str]:
        shared = (call for call, owners in zip(live.survey.calls, live.owners, strict=True) if owners is None)
        return (
            live.survey.strays.union(self.failed_rules, *(call.names.values() for call in shared))
            & live.survey.leaves.keys()
        )

    def _add_signs(
        self, live: LiveGraph, layout: BatchLayout, plan: PassPlan, parameters: Mapping[str, Tensor]
    ) -> None:
        leaves = live.survey.leaves
        plan.left_out = dict.fromkeys(live.learned_weights(parameters), _LEARNED_WEIGHT)
        wanted = leaves.keys() if plan.interaction else self._names_by_signs(live)
        if names := [name for name in leaves if name in wanted and name not in plan.left_out]:
            found = live.signed_gradients(layout, self._signs(live), [leaves[name].variable for name in names])
            plan.by_signs = dict(zip(names, found, strict=True))

    def _signs(self, live: LiveGraph) -> Tensor:
        """As many of +1 as of −1, with one 0 if the examples are an odd number."""
        count = live.examples
        order = torch.randperm(count, generator=self._generator, device="cpu")
        return ((order < count // 2).float() - (order >= count - count // 2).float()).to(live.device)

    def _with_owners(self, live: LiveGraph, plan: PassPlan) -> PassPlan:
        """Tell each layer call which example its positions belong to."""
        for call, owners in zip(live.survey.calls, live.owners, strict=False):
            if owners:
                live.survey.place(call, owners)
        return plan
