"""How far each approximate method of `curv.analyze` lies from the exact one, statistic by statistic.

Prints the table in benchmarks/README.md. Each cell is the median of approximate / exact over the weight
blocks of three small, briefly trained models and three seeds, then the lowest and highest ratio.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import curv

MODES: dict[str, dict[str, Any]] = {
    "kron": {"method": "kron"},
    "ekfac": {"method": "ekfac"},
    "exact-sampled": {"method": "exact", "samples": 2},
    "kron-sampled": {"method": "kron", "samples": 2},
}
EXAMPLES, CLASSES, SEEDS = 64, 10, 3
Problem = tuple[nn.Module, Tensor, Tensor]


class Tagger(nn.Sequential):
    """Labels every position, with classes on the axis that cross-entropy expects."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens).mT


def noisy_prototypes(*shape: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (512,))
    return torch.randn(CLASSES, *shape)[labels] / 2 + torch.randn(512, *shape), labels


def mlp() -> Problem:
    model = nn.Sequential(nn.Linear(24, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, CLASSES))
    return model, *noisy_prototypes(24)


def cnn() -> Problem:
    features = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3, stride=2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(32, CLASSES)), *noisy_prototypes(1, 8, 8)


def tagger() -> Problem:
    tokens = torch.randint(20, (512, 4))
    labels = torch.distributions.Categorical(logits=2 * torch.randn(20, CLASSES)[tokens]).sample()
    return Tagger(nn.Embedding(20, 12), nn.Linear(12, 16), nn.GELU(), nn.Linear(16, CLASSES)), tokens, labels


def ratios(make: Callable[[], Problem], seed: int) -> Iterator[tuple[str, str, float]]:
    torch.manual_seed(seed)
    (model, inputs, labels), loss = make(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(30):
        optimizer.zero_grad()
        loss(model(inputs[EXAMPLES:]), labels[EXAMPLES:]).backward()
        optimizer.step()
    held_out = inputs[:EXAMPLES], labels[:EXAMPLES]
    exact = curv.analyze(model, held_out, loss, method="exact", params="*weight")
    for mode, options in MODES.items():
        report = curv.analyze(model, held_out, loss, params="*weight", seed=seed, **options)
        for name in report:
            for statistic, value in exact[name].items():
                if statistic != "mean_backprop":  # zero in a softmax head, so it has no ratio
                    yield statistic, mode, report[name][statistic] / value


def main() -> None:
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for make in (mlp, cnn, tagger):
        for seed in range(SEEDS):
            for statistic, mode, ratio in ratios(make, seed):
                table[statistic][mode].append(ratio)
    print("| Statistic | " + " | ".join(f"`{mode}`" for mode in MODES) + " |\n|" + " --- |" * (len(MODES) + 1))
    unchanged = []
    for statistic, row in table.items():
        if all(abs(ratio - 1) < 1e-6 for cell in row.values() for ratio in cell):
            unchanged.append(f"`{statistic}`")
        else:
            cells = (f"{statistics.median(r):.3g} ({min(r):.2g} to {max(r):.3g})" for r in row.values())
            print(f"| `{statistic}` | " + " | ".join(cells) + " |")
    print("\nEqual in every method:", ", ".join(unchanged))


if __name__ == "__main__":
    main()
