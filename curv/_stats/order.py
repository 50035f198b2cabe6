"""Detects data that is sorted, for example by class, instead of shuffled."""

import math

import torch
from torch import Tensor


class OrderTest:
    """Tests whether successive vectors are correlated. For n shuffled ones, the correlation is about ±1/√n."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.previous = torch.zeros(0, width, dtype=torch.float64, device=device)
        self.sums = self.previous.new_zeros(width + 3)  # unit vectors, neighbours' cosines, pairs, vectors

    def add(self, vectors: Tensor) -> None:
        """Add the next vectors, (m, width), in the order of the data."""
        # Normalise, so that two large gradients that are adjacent by chance cannot decide the test.
        norms = vectors.double().norm(dim=1, keepdim=True)
        units = (vectors / norms)[norms[:, 0] > 0]
        chain = torch.cat([self.previous, units])
        neighbours = (chain[1:] * chain[:-1]).sum(1)
        counts = units.new_tensor([len(neighbours), len(units)])
        self.sums += torch.cat([units.sum(0), neighbours.sum(0, keepdim=True), counts])
        self.previous = chain[-1:].clone()

    def looks_sorted(self) -> bool:
        """Whether neighbours are more alike than random pairs, by over six standard errors."""
        neighbours, pairs, count = self.sums[-3:].tolist()
        if not pairs:
            return False
        common = float(self.sums[:-3].square().sum()) / count**2
        return neighbours / pairs - common > 6 * (1 - common) / math.sqrt(pairs) + 1e-9
