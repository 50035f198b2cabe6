"""One source's gradients, summed over groups of examples, in memory that does not grow with the data.

A draw is an example, or a whole batch where examples have no gradient of their own. Draw i is in group i mod 17.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from curv._critical.variance_ratio import SKETCH_WIDTH, ParameterSums, renumbered
from curv._distributed import Ranks

GROUPS = 17  # a prime, so that labels which repeat in a cycle spread evenly over the groups


class GroupSums:
    """For each piece of data, call `add` for its `next_groups`, and then `count`. Large parameters are sketched."""

    def __init__(self, parameters: Mapping[str, Tensor], seed: int) -> None:
        sketched = [name for name, parameter in parameters.items() if parameter.numel() > SKETCH_WIDTH]
        self.by_parameter = ParameterSums(parameters, sketched, seed, GROUPS)
        self.counts, self.draws = torch.zeros(2, GROUPS, dtype=torch.float64, device="cpu")  # examples and draws
        self.weight = 0.0  # what the loss's mean divides by
        self.summed_size = 0  # the largest batch, if the loss is a sum

    @property
    def examples(self) -> int:
        return int(self.counts.sum())

    def next_groups(self, draws: int) -> dict[int, slice]:
        """For the next `draws`: each group, with its members among them."""
        done = int(self.draws.sum())
        return {(done + start) % GROUPS: slice(start, None, GROUPS) for start in range(min(draws, GROUPS))}

    def add(self, name: str, group: int, vector_sum: Tensor, square_sum: Tensor) -> None:
        device = self.by_parameter.device
        self.by_parameter[name].add(group, vector_sum.to(device), square_sum.to(device))

    def count(self, draws: int, examples_each: int, weight: float, summed_size: int) -> None:
        added = ((int(self.draws.sum()) + torch.arange(draws, device="cpu")) % GROUPS).bincount(minlength=GROUPS)
        self.draws += added
        self.counts += added * examples_each
        self.weight, self.summed_size = self.weight + weight, max(self.summed_size, summed_size)

    def join(self, ranks: Ranks) -> None:
        """Adds the sums of all ranks, as if their data had come in rank order."""
        offset = sum(ranks.gather(int(self.draws.sum()))[: ranks.index])
        for sums in self.by_parameter.shifted(offset):
            ranks.sum(sums)
        own = renumbered(self.counts, offset), renumbered(self.draws, offset), self.weight, self.summed_size
        counts, draws, weights, sizes = zip(*ranks.gather(own), strict=True)
        self.counts, self.draws = torch.stack(counts).sum(0), torch.stack(draws).sum(0)
        self.weight, self.summed_size = sum(weights), max(sizes)
