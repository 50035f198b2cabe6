"""Variance over squared mean of a stream of vectors, in memory that does not grow with the stream.

Example i belongs to group i mod 16. Each group keeps its count, the sum of its vectors and the sum of their
squared norms, which is all that the ratio and its jackknife need. Sums are in float64, on the CPU where the
parameters' device has none.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from curv._stats.estimate import Estimate, ratio_estimate, undefined
from curv._stats.order import OrderTest
from curv._torch import float64_device

GROUPS = 16
SKETCH_WIDTH = 16381  # a prime, so that a weight's rows and columns both spread over all the buckets
_ORDER_WIDTH = 4


@dataclass(frozen=True)
class GroupMoments:
    """The groups' moments. The vectors' coordinates come in J blocks, which the jackknife may leave out."""

    squares: Tensor  # (J, 16): Σ ‖z‖² over a group
    products: Tensor  # (J, 16, 16): inner products of the groups' sums, perhaps from sketches
    whole: Tensor  # (J,): ‖Σ z‖² over all examples, always exact

    def __add__(self, other: "GroupMoments") -> "GroupMoments":
        """The moments of the two vectors concatenated."""
        return GroupMoments(self.squares + other.squares, self.products + other.products, self.whole + other.whole)


class GradientSums:
    """Group sums of one parameter's gradients. With `sketch_seed`, CountSketches of them and the exact total."""

    def __init__(self, size: int, device: torch.device, sketch_seed: int | None, groups: int) -> None:
        self.signs = None
        if sketch_seed is not None:
            shape, generator = (-(-size // SKETCH_WIDTH), SKETCH_WIDTH), torch.Generator().manual_seed(sketch_seed)
            self.signs = (
                torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu").mul_(2).sub_(1).to(device)
            )
        # The last column holds the squares, so that one tensor has all that is kept by group.
        width = size if self.signs is None else SKETCH_WIDTH
        self.by_group = torch.zeros(groups, width + 1, dtype=torch.float64, device=device)
        self.total = self.by_group.new_zeros(0 if self.signs is None else size)

    def add(self, group: int, vector_sum: Tensor, square_sum: Tensor) -> None:
        if self.signs is not None:
            self.total += vector_sum
            padded = F.pad(vector_sum, (0, self.signs.numel() - len(vector_sum)))
            vector_sum = padded.view_as(self.signs).mul_(self.signs).sum(0)
        self.by_group[group, :-1] += vector_sum
        self.by_group[group, -1] += square_sum

    def moments(self) -> GroupMoments:
        sums, squares = self.by_group[:, :-1], self.by_group[:, -1]
        total = sums.sum(0) if self.signs is None else self.total
        return GroupMoments(squares[None].cpu(), (sums @ sums.T)[None].cpu(), (total @ total)[None].cpu())


class ParameterSums(dict[str, GradientSums]):
    """The group sums of each parameter, by its name."""

    def __init__(
        self, parameters: Mapping[str, Tensor], sketched: Collection[str], seed: int, groups: int = GROUPS
    ) -> None:
        self.device = float64_device(next(iter(parameters.values())).device)
        for index, (name, parameter) in enumerate(parameters.items()):
            sketch_seed = (seed + index) % 2**63 if name in sketched else None
            self[name] = GradientSums(parameter.numel(), self.device, sketch_seed, groups)

    def shifted(self, offset: int) -> list[Tensor]:
        """All sums, to add over ranks, with the groups renumbered as if `offset` vectors had come first."""
        totals = [sums.total for sums in self.values() if len(sums.total)]
        return [*(renumbered(sums.by_group, offset) for sums in self.values()), *totals]

    def ratios(
        self, counts: Tensor, dataset_size: int | None, batches: Tensor | None = None
    ) -> tuple[Estimate, dict[str, Estimate]]:
        """`variance_ratio` of all parameters together, and of each."""
        moments = {name: sums.moments() for name, sums in self.items()}
        each = {name: variance_ratio(part, counts, dataset_size, batches=batches) for name, part in moments.items()}
        return variance_ratio(reduce(add, moments.values()), counts, dataset_size, batches=batches), each


class GradientOrder(OrderTest):
    """Tests for sorted data, on random projections of the gradients of the last small parameter, such as a bias."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__(_ORDER_WIDTH, device)
        self.name = min(reversed(list(parameters)), key=lambda name: max(parameters[name].numel(), SKETCH_WIDTH))
        shape, generator = (parameters[self.name].numel(), _ORDER_WIDTH), torch.Generator().manual_seed(0)
        self.directions = torch.randn(shape, generator=generator, device="cpu").to(device)


def renumbered(by_group: Tensor, offset: int) -> Tensor:
    """`by_group` itself, with each group moved on by `offset`."""
    return by_group.copy_(by_group.roll(offset, 0)) if offset % len(by_group) else by_group


class ProjectedSums:
    """Group sums of z = V g. Each coordinate of z is a row of V, and has the group of that row's example."""

    def __init__(self, root_groups: Tensor) -> None:
        self.root_groups = root_groups
        self.by_group = root_groups.new_zeros(GROUPS, len(root_groups) + GROUPS, dtype=torch.float64)

    def add(self, groups: Tensor, vectors: Tensor) -> None:
        members = F.one_hot(groups, GROUPS).T.double()
        self.by_group[:, :-GROUPS] += members @ vectors
        self.by_group[:, -GROUPS:].index_add_(1, self.root_groups, members @ vectors.square())

    def moments(self) -> GroupMoments:
        blocks = [self.by_group[:, :-GROUPS][:, self.root_groups == j] for j in range(GROUPS)]
        products = torch.stack([sums @ sums.T for sums in blocks]).cpu()
        return GroupMoments(self.by_group[:, -GROUPS:].T.cpu(), products, products.sum((1, 2)))


def variance_ratio(
    moments: GroupMoments,
    counts: Tensor,
    dataset_size: int | None,
    root_counts: Tensor | None = None,
    batches: Tensor | None = None,
) -> Estimate:
    """tr Cov z / ‖E z‖², as the ratio of unbiased estimates, for examples drawn without replacement.

    With `root_counts`, the examples behind V in each group, a replicate leaves its group out of V as well.
    With `batches`, their number in each group, a batch of b with mean m has added b·m and b‖m‖² to the sums:
    what its examples would, if they all had that mean. The variance is then that between the batches.
    """
    examples, draws = int(counts.sum()), counts if batches is None else batches
    if draws.sum() < 2:
        return undefined("a variance needs more examples")
    occupied = counts > 0 if root_counts is None else counts + root_counts > 0
    ones = counts.new_ones(GROUPS, dtype=torch.float64)
    kept = torch.cat([ones[None], 1 - ones.diag()[occupied]])  # all, then replicates
    blocks = kept.new_ones(len(kept), 1) if root_counts is None else kept / (kept @ root_counts.double())[:, None]
    n = kept @ counts.double()
    squares = torch.einsum("rj,rk,jk->r", blocks, kept, moments.squares)
    whole = torch.einsum("rj,rk,rl,jkl->r", blocks, kept, kept, moments.products)
    whole[0] = blocks[0] @ moments.whole
    variance = (squares - whole / n) / (kept @ draws.double() - 1)
    share = 0.0 if dataset_size is None else 1 / dataset_size
    numerator, denominator = variance * (1 - share), whole / n**2 - variance * (1 / n - share)
    # With all examples seen, V and the choice of batches are still samples.
    unseen = 1 - examples / dataset_size if dataset_size and root_counts is None and batches is None else 1.0
    return ratio_estimate(
        max(float(numerator[0]), 0.0),  # identical vectors leave a rounding error of either sign
        float(denominator[0]),
        numerator[1:],
        denominator[1:],
        covariance_scale=unseen,
    )


def examples_to_resolve(estimate: Estimate, examples: int) -> int:
    """About how many examples in all would bring the denominator's error down to half of its value.

    With denominator b ± r, `low` is close to numerator / (b + r), and r falls at least as fast as 1 / √n.
    A b that is lost in the noise is guessed to be r / 4, so the answer is 4 to 64 times `examples`.
    """
    radius = estimate.value / estimate.low - 1 if estimate.low > 0 else math.inf
    return math.ceil(examples * (2 * min(max(radius, 1), 4)) ** 2)
