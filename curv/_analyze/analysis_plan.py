"""Chooses each parameter's method for `analyze`, and estimates the memory that the call needs."""

import math

import torch

from curv._budget import Budget
from curv._capture import DEFAULT_SAMPLES, MAX_EXACT_ROWS
from curv._linalg.lyapunov import CAUCHY_TERMS
from curv._planning import Demand, Trial

MAX_EXACT_SIDE = 2048  # `auto` is exact up to an eigenproblem of this size
_GRAPH_BYTES = 2**28  # per thread: the graph size above which a pass on the CPU slows down
_MIN_PIECE_SIZE = 6  # examples
_SOLVER_VECTORS = 24  # parameter-sized vectors that the iterative solvers hold at once


class AnalysisPlan:
    """Which parameters are exact or Kronecker-factored, and which use sampled labels.

    The choice depends only on shapes, so repeated calls during a training run use the same method. Rows that are
    `preconditioned` have no Kronecker factors.
    """

    def __init__(self, trial: Trial, examples: int, method: str, samples: int | None, preconditioned: bool) -> None:
        self.trial, self.examples, self._preconditioned = trial, examples, preconditioned
        if samples is None and method == "auto" and trial.root_rows > MAX_EXACT_ROWS:
            samples = DEFAULT_SAMPLES
        self.samples = samples or DEFAULT_SAMPLES
        self.size = sum(footprint.size for footprint in trial.footprints.values())
        self.methods: dict[str, str] = {}
        self.sampled: set[str] = set()
        count = examples * (samples or trial.root_rows)
        for name, footprint in trial.footprints.items():
            small = min(count, footprint.size) <= MAX_EXACT_SIDE
            wanted = method if method != "auto" else "exact" if small else "kron"
            self.methods[name] = wanted if footprint.factor_numbers and not preconditioned else "exact"
            too_large = self.methods[name] != wanted and not small and trial.root_rows > self.samples
            if samples or too_large:
                self.sampled.add(name)
        self.exact_total = method == "exact" or (method == "auto" and min(count, self.size) <= MAX_EXACT_SIDE)
        self.iterative = method == "auto"
        """Whether Kronecker blocks take sharpness and step sizes from the exact H, by iterative solvers."""
        self.exact_product = bool(self.sampled) and method in ("auto", "exact")
        """Whether an extra pass computes the total's `grad_curv` without sampling."""
        self.also_sampled = self.methods.keys() - self.sampled if self.sampled and self.iterative else set()
        """Parameters with an exact root that need a sampled one too: the total needs the same rows in all blocks."""

    def fastest_piece_size(self, examples: int, device: torch.device) -> float:
        """The number of examples per pass that is fastest, or infinity if the batch should stay whole.

        On the CPU, a large graph misses the caches and keeps the allocator from reusing memory. Splitting costs an
        extra forward pass, so it pays only for two or more full pieces.
        """
        fitting = max(_MIN_PIECE_SIZE, _GRAPH_BYTES * torch.get_num_threads() / max(1, self.trial.graph_bytes))
        return fitting if device.type == "cpu" and examples >= 2 * fitting else math.inf

    def _stacks(self, name: str) -> int:
        """Rows per example: one gradient, and those of the root."""
        return 1 + (self.samples if name in self.sampled else self.trial.root_rows)

    def _eigenproblem(self, stacks: int, size: int) -> float:
        """Bytes for the smaller of the Gram and P × P matrices in float64, with eigenvectors and LAPACK's workspace."""
        side = min(stacks * self.examples, size)
        return 8 * (6 * side**2 + 3 * side * self.examples)

    def require_memory(self, budget: Budget, data_bytes: float) -> Demand:
        """Raises if the stored rows and the eigenproblems exceed the budget, else returns what the passes need.

        The estimate assumes that all examples are as long as the trial's.
        """
        kept, workspace = data_bytes + 3 * self.trial.gradient_bytes * self._preconditioned, 0.0
        for name, footprint in self.trial.footprints.items():
            stacks, factored = self._stacks(name), self.methods[name] != "exact"
            rows = self.examples * footprint.kept(stacks + self.samples * (name in self.also_sampled), factored)
            needed = 2 * rows + 16 * footprint.size + self._eigenproblem(1 if factored else stacks, footprint.size)
            if factored:
                size = min(footprint.size, self.examples * footprint.touched)
                needed += 8 * (4 * (footprint.factor_numbers or 0) + (3 * CAUCHY_TERMS + 64) * size)
                kept += 8 * 8 * size
            if self.iterative and not self.exact_total:
                needed = max(needed, 8 * _SOLVER_VECTORS * footprint.size)
            kept, workspace = kept + rows, max(workspace, needed)
        stacks = max(map(self._stacks, self.methods)) if self.exact_total else 1
        workspace = max(workspace, self._eigenproblem(stacks, self.size))
        budget.require(
            kept + workspace,
            f"Analysing {self.examples:,} examples over {self.size:,} parameters",
            'Pass fewer examples or `params`, set `samples=`, use method="auto"',
        )
        if self.exact_product:  # it also holds the mean gradient, and a graph for double backward
            return Demand(kept + 3 * self.trial.gradient_bytes, self.trial.pass_bytes(graphs=5))
        return Demand(kept + self.trial.gradient_bytes, self.trial.pass_bytes())
