"""Chooses how the Monitor gets per-example gradient norms from each backward pass.

There are three methods, in order of preference. A *rule* is a layer type's formula for per-example gradients, from the
layer's inputs and output gradients. The *signed pass* is one extra backward pass with a random sign on each example's
loss. Failing both, whole micro-batches or ranks are compared.

The first two need the batch axis of each layer. `LiveGraph.check` finds it, and it is cached by graph structure.
"""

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
    """How one backward pass is measured. A parameter in neither `by_signs` nor `left_out` uses its layer's rule."""

    examples: int
    interaction: str = ""  # why the rules cannot be used, such as examples that interact; empty if they can
    by_signs: dict[str, Tensor | None] = field(default_factory=dict)  # by parameter, the signed pass's gradient
    left_out: dict[str, str] = field(default_factory=dict)  # parameters that are not measured, with the reason
    verify: bool = False  # whether to test that the rules' per-example gradients add up to the gradient

    @property
    def by_rules(self) -> bool:
        return not self.interaction and self.examples > 1

    @property
    def spread_factor(self) -> float:
        """Converts the signed pass's squared norm to Σ‖cᵢ − c̄‖², where cᵢ is example i's part of the gradient.

        With n examples, m signs of ±1 that sum to zero, and the other signs 0: Σ‖cᵢ − c̄‖² = (n − 1) / m · E‖Σ ±cᵢ‖².
        """
        return (self.examples - 1) / (self.examples // 2 * 2)


@dataclass
class Planner:
    """Makes a `PassPlan` for each backward pass. Cached batch axes are checked again every `_RECHECK_STEPS` steps."""

    ranks: int = 1
    failed_rules: dict[str, str] = field(default_factory=dict)  # parameters whose rule has failed, with the reason
    interaction: str = ""  # why the rules cannot be used, if the self-check on the `probe` batch has failed
    steps: int = 0
    wants_lineage: bool = True  # whether the next forward pass should mark which graph nodes depend on the batch
    has_several_units: bool = False  # whether the last step had several micro-batches or ranks
    _layouts: dict[Hashable, BatchLayout] = field(default_factory=dict)
    _verified: set[Hashable] = field(default_factory=set)
    _generator: torch.Generator = field(default_factory=torch.Generator)

    def __post_init__(self) -> None:
        self.has_several_units = self.ranks > 1
        self._generator.manual_seed(torch.distributed.get_rank() if self.ranks > 1 else 0)

    def end_step(self, units: int, finite: bool) -> None:
        """Keeps the step's new layouts only if its gradients were finite. `units` is its number of backward passes."""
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
        """Returns the plan for the coming backward pass, running the layout check and the signed pass if needed."""
        survey, batches = live.survey, live.batches
        # `max` picks a non-empty string, if there is one.
        mixing = max(batch.mixing for batch in batches)
        reason = f"{mixing} mixes the examples of a batch" if mixing else self.interaction
        if skip_reason := max(batch.skip_reason for batch in batches):
            return self._by_micro_batch(live, skip_reason)
        if live.examples < 2 or (reason and (self.has_several_units or not mixing)):
            return self._by_micro_batch(live, reason)
        if obstacle := max(batch.obstacle for batch in batches):
            return self._by_micro_batch(live, _UNSAFE.format(obstacle))
        live.count(live.examples)
        # With an axis of length 1, (batch, time) and (time, batch) flatten alike, so such inputs get their own key.
        key = survey.structure, len(batches), mixing, batches[0].single_axes
        layout = self._layouts.get(key)
        owners = layout.owners(survey.calls, live.examples) if layout and not layout.interaction else None
        is_known = layout is not None and bool(layout.interaction or owners is not None)
        if layout and is_known:
            live.owners = owners or []
            if layout.interaction or not (reason or layout.normalised or self._needs_rerun(live)):
                self.wants_lineage = False
                return self._assign_examples(live, PassPlan(live.examples, layout.interaction))
        if obstacle := obstacle_to_rerun(live.nodes, live.device):
            plan = self._by_micro_batch(live, _UNSAFE.format(obstacle))
            self.wants_lineage = not self.steps  # some obstacles, such as DDP's static graph, last one step
            return plan
        with rerunning(live.device):
            if not (layout and is_known):
                layout = self._find_layout(live, key)
            plan = PassPlan(live.examples, layout.interaction, verify=not is_known)
            if not layout.interaction:
                plan.interaction = reason or ("a batch norm mixes the examples" if layout.normalised else "")
                self._run_signed_pass(live, layout, plan, parameters)
        self.wants_lineage = bool(plan.by_signs) or key not in self._layouts
        return self._assign_examples(live, plan)

    def _by_micro_batch(self, live: LiveGraph, reason: str) -> PassPlan:
        """A plan that takes only the pass's total gradient norm, to compare with other micro-batches and ranks."""
        self.wants_lineage = False
        return PassPlan(live.examples, reason)

    def _needs_rerun(self, live: LiveGraph) -> bool:
        """Whether some parameter needs the signed pass, or has a hook whose effect the rules cannot see."""
        leaves = live.survey.leaves.values()
        return bool(self._names_without_rule(live)) or any(gradient_hooks(leaf.variable) for leaf in leaves)

    def _find_layout(self, live: LiveGraph, key: Hashable) -> BatchLayout:
        """Finds the batch axis of each layer call, and caches the result if it holds for other batches."""
        layout = live.check()
        self._layouts.pop(key, None)
        self._verified.discard(key)
        # Without lineage, a shared tensor such as a position embedding looks like an interaction, so do not cache that.
        is_sure = not layout.interaction or all(batch.has_lineage for batch in live.batches)
        if layout.reusable and is_sure and len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[key] = layout
        return layout

    def _names_without_rule(self, live: LiveGraph) -> set[str]:
        """Parameters used outside their layer or in a call that all examples share, and those whose rule has failed."""
        shared = (call for call, owners in zip(live.survey.calls, live.owners, strict=True) if owners is None)
        return (
            live.survey.strays.union(self.failed_rules, *(call.names.values() for call in shared))
            & live.survey.leaves.keys()
        )

    def _run_signed_pass(
        self, live: LiveGraph, layout: BatchLayout, plan: PassPlan, parameters: Mapping[str, Tensor]
    ) -> None:
        leaves = live.survey.leaves
        plan.left_out = dict.fromkeys(live.learned_weights(parameters), _LEARNED_WEIGHT)
        wanted = leaves.keys() if plan.interaction else self._names_without_rule(live)
        if names := [name for name in leaves if name in wanted and name not in plan.left_out]:
            found = live.signed_gradients(layout, self._signs(live), [leaves[name].variable for name in names])
            plan.by_signs = dict(zip(names, found, strict=True))

    def _signs(self, live: LiveGraph) -> Tensor:
        """Returns (examples,) random signs with as many +1 as −1, and one 0 if the count is odd."""
        count = live.examples
        order = torch.randperm(count, generator=self._generator, device="cpu")
        return ((order < count // 2).float() - (order >= count - count // 2).float()).to(live.device)

    def _assign_examples(self, live: LiveGraph, plan: PassPlan) -> PassPlan:
        """Tells each layer call which example each position of its output belongs to. Returns `plan` unchanged."""
        for call, owners in zip(live.survey.calls, live.owners, strict=False):
            if owners:
                live.survey.place(call, owners)
        return plan
