"""What a Monitor knows of the model from one step to the next, and the plan for a backward pass that follows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curv._capture.survey import Survey
from curv._capture.taps import Call
from curv._monitor.junctions import Signer
from curv._monitor.live_check import Layout, LiveGraph
from curv._monitor.reruns import collective_in, repeatable, undisturbed
from curv._torch import saved_by
from curv._workload import graph

_RECHECK_STEPS = 100
_MOST_LAYOUTS = 32
_UNCHECKED = "its examples cannot be found without a second backward pass, which this step cannot take"
_LEARNED_WEIGHT = "it scales a loss that is already averaged"


@dataclass
class Plan:
    """How one backward pass is measured. A parameter in neither `by_signs` nor `left_out` goes by its layer's rule."""

    examples: int
    interaction: str = ""  # why the examples have no gradients of their own
    by_signs: dict[str, Tensor | None] = field(default_factory=dict)  # Σ ±cᵢ, unless the `signer` is to find it
    left_out: dict[str, str] = field(default_factory=dict)
    verify: bool = False  # whether to test that the rules' rows add up to the gradient, and the signer's sums
    signer: Signer | None = None

    @property
    def by_rules(self) -> bool:
        return not self.interaction and self.examples > 1

    @property
    def spread_factor(self) -> float:
        """With m of n signs ±1, and their sum zero, Σ‖cᵢ − c̄‖² = (n − 1) / m · E‖Σ ±cᵢ‖²."""
        return (self.examples - 1) / (self.examples // 2 * 2)

    def pop_signed(self, name: str) -> Tensor | None:
        signed = self.by_signs.pop(name)
        if self.signer and self.verify:
            self.signer.confirm(name, signed)
        return self.signer.pop(name) if self.signer and not self.verify else signed


@dataclass
class Trust:
    ranks: int = 1
    suspects: dict[str, str] = field(default_factory=dict)  # parameters whose rule has failed, with the reason
    interaction: str = ""  # found by a probe
    steps: int = 0
    wants_lineage: bool = True  # whether the next forward pass is likely to be checked, or backpropagated with signs
    may_rerun: bool = True  # until a checkpoint is seen that allows only one backward pass
    has_several_units: bool = False  # whether the last step had whole micro-batches or ranks to compare
    _has_checked: bool = False  # since the layouts were last forgotten
    _layouts: dict[Hashable, Layout] = field(default_factory=dict)
    _verified: set[Hashable] = field(default_factory=set)
    _generator: torch.Generator = field(default_factory=torch.Generator)

    def __post_init__(self) -> None:
        self.has_several_units = self.ranks > 1
        self._generator.manual_seed(torch.distributed.get_rank() if self.ranks > 1 else 0)

    def end_step(self, units: int, finite: bool) -> None:
        """A check on gradients that overflowed proves nothing."""
        self.steps, self.has_several_units = self.steps + 1, units > 1 or self.ranks > 1
        if self.steps % _RECHECK_STEPS == 0 or not (finite or self._verified):
            self._layouts.clear()
            self._verified.clear()
            self.wants_lineage, self._has_checked = True, False
        elif finite:
            self._verified.update(self._layouts)
        for key in self._layouts.keys() - self._verified:
            del self._layouts[key]

    def plan(self, live: LiveGraph, model: torch.nn.Module, parameters: Mapping[str, Tensor]) -> Plan:
        """Runs whatever extra backward passes the graph needs, and gives each call its owners."""
        survey, batches = live.survey, live.batches
        mixing = max(batch.mixing for batch in batches)
        reason = f"{mixing} mixes the examples of a batch" if mixing else self.interaction
        if (
            live.examples < 2
            or any(batch.flaw for batch in batches)
            or (reason and (self.has_several_units or not mixing))
        ):
            self.wants_lineage = False
            return Plan(live.examples, reason)
        live.count(live.examples)
        if not (self.may_rerun and all(batch.may_rerun for batch in batches)):
            return self._by_shapes(live, reason)
        # An axis of length 1 hides which side of the examples it is flattened on.
        key = survey.structure, len(batches), mixing, batches[0].single_axes
        layout = self._layouts.get(key)
        owners = layout.owners(survey.calls, live.examples) if layout and not layout.interaction else None
        is_known = layout is not None and bool(layout.interaction or owners is not None)
        if layout and is_known:
            live.owners = owners or []
            if plan := self._without_extra_pass(live, layout, reason):
                self.wants_lineage = bool(plan.by_signs)
                return self._placed(live, plan)
        if self.ranks > 1 and (function := collective_in(live.nodes)):
            return Plan(live.examples, f"the backward of {function} seems to involve the other ranks")
        with undisturbed(model, live.device), repeatable(live.nodes):
            if not (layout and is_known):
                layout = self._checked(live, key)
            plan = Plan(live.examples, layout.interaction, verify=not is_known)
            if not layout.interaction:
                plan.interaction = reason or ("a batch norm mixes the examples" if layout.normalised else "")
                self._add_signs(live, layout, plan, parameters)
        self.wants_lineage = bool(plan.by_signs) or key not in self._layouts
        return self._placed(live, plan)

    def _without_extra_pass(self, live: LiveGraph, layout: Layout, reason: str) -> Plan | None:
        if layout.interaction:
            return Plan(live.examples, layout.interaction)
        if reason or layout.normalised:
            return None
        if not (names := self._names_by_signs(live)):
            return Plan(live.examples)
        if layout.junctions and layout.junctions.confirmed >= names:
            signer = live.signer(layout.junctions, names, lambda: self._signs(live))
            return Plan(live.examples, by_signs=dict.fromkeys(names), signer=signer) if signer else None
        return None

    def _checked(self, live: LiveGraph, key: Hashable) -> Layout:
        # A loop whose length varies has a new graph in most steps, so its many junctions would seldom be used.
        layout, self._has_checked = live.check(loops=not self._has_checked), True
        self._layouts.pop(key, None)
        self._verified.discard(key)
        # Without the lineage, a table that all examples share cannot be told from their data.
        is_sure = not layout.interaction or all(batch.has_lineage for batch in live.batches)
        if layout.lasting and is_sure and len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[key] = layout
        return layout

    def _names_by_signs(self, live: LiveGraph) -> set[str]:
        shared = (call for call, owners in zip(live.survey.calls, live.owners, strict=True) if owners is None)
        return (
            live.survey.strays.union(self.suspects, *(call.names.values() for call in shared))
            & live.survey.leaves.keys()
        )

    def _add_signs(self, live: LiveGraph, layout: Layout, plan: Plan, parameters: Mapping[str, Tensor]) -> None:
        leaves = live.survey.leaves
        plan.left_out = dict.fromkeys(live.learned_weights(parameters), _LEARNED_WEIGHT)
        wanted = leaves.keys() if plan.interaction else self._names_by_signs(live)
        if names := [name for name in leaves if name in wanted and name not in plan.left_out]:
            signs = self._signs(live)
            found = live.signed_gradients(layout, signs, [leaves[name].variable for name in names])
            plan.by_signs = dict(zip(names, found, strict=True))
            if plan.verify and layout.lasting and layout.junctions and not (plan.interaction or plan.left_out):
                plan.signer = live.signer(layout.junctions, names, lambda: signs)

    def _signs(self, live: LiveGraph) -> Tensor:
        """As many of +1 as of −1, with one 0 if the examples are an odd number."""
        count = live.examples
        order = torch.randperm(count, generator=self._generator, device="cpu")
        return ((order < count // 2).float() - (order >= count - count // 2).float()).to(live.device)

    def _placed(self, live: LiveGraph, plan: Plan) -> Plan:
        for call, owners in zip(live.survey.calls, live.owners, strict=False):
            if owners:
                live.survey.place(call, owners)
        return plan

    def _by_shapes(self, live: LiveGraph, interaction: str) -> Plan:
        """Where one more backward pass would fail, or could leave the ranks waiting for each other."""
        survey, count = live.survey, live.examples
        self.wants_lineage = False
        if len(live.batches) > 1:
            return Plan(count, interaction or "one backward pass went through several calls of the model")
        unsure = survey.unplaced + [
            call
            for call in survey.calls
            if not call.broadcast and count in call.output_shape[1 : call.axes] and _is_transposed(survey, call)
        ]
        names = survey.strays.union(*(call.names.values() for call in unsure))
        return Plan(
            count, interaction, left_out=dict.fromkeys(names, _UNCHECKED), verify=self.steps % _RECHECK_STEPS == 0
        )


def _is_transposed(survey: Survey, call: Call) -> bool:
    """Whether the call's input or output has its axes swapped, as a time-first layer's and a table of pairs' have."""
    neighbours = survey.taps[call].next_functions[1][0], *survey.users_of(call)
    return any(
        graph.kind_of(node) in graph.kinds("Permute", "Transpose") and _moves_first_axis(node) for node in neighbours
    )


def _moves_first_axis(node: graph.Node) -> bool:
    if graph.kind_of(node) == "PermuteBackward0":
        return saved_by(node, "dims")[0] != 0
    return 0 in (saved_by(node, "dim0"), saved_by(node, "dim1"))
