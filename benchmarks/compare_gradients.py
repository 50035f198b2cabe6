"""How often the 95% intervals of `compare_gradients` hold the truth.

python benchmarks/compare_gradients.py

Two sources are drawn with replacement from two populations of digits, whose exact statistics come from all their
per-example gradients. One population has the true labels. The other has wrong labels for some classes.
"""

import argparse

import torch
from torch import nn

import curv
from curv_experiments.digits import load_digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=100)
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    (x, y), _ = load_digits()
    model, loss = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)), nn.CrossEntropyLoss()
    optimizer, labels = torch.optim.SGD(model.parameters(), 0.3), {"a": y, "b": y.where(y > 2, (y + 1) % 3)}
    print("| Steps | Examples | True cosine | Plain | Estimated | Resolved | Cosine | Norm | Variance |")
    print("| --- " * 9 + "|")
    for steps in (0, 30):
        for _ in range(steps):
            optimizer.zero_grad()
            sum(loss(model(x), each) for each in labels.values()).backward()
            optimizer.step()
        rows = {
            name: torch.cat([part.flatten(1) for part in curv.per_example_grads(model, (x, each), loss).values()], 1)
            for name, each in labels.items()
        }
        cosine = float(torch.cosine_similarity(rows["a"].mean(0), rows["b"].mean(0), 0))
        norm, variance = float(rows["a"].mean(0).norm()), float(rows["a"].var(0, correction=0).sum())
        for size in (64, 512):
            outcomes = []
            for _ in range(repeats):
                drawn = {name: torch.randint(len(x), (size,)) for name in labels}
                found = curv.compare_gradients(model, {n: (x[i], labels[n][i]) for n, i in drawn.items()}, loss)
                estimates = found.cosine["a", "b"], found.norm["a"], found.variance["a"]
                hits = [e.low <= truth <= e.high for e, truth in zip(estimates, (cosine, norm, variance), strict=True)]
                plain = torch.cosine_similarity(*(rows[name][index].mean(0) for name, index in drawn.items()), 0)
                outcomes.append([plain, estimates[0].value, estimates[0].resolved, *hits])
            table = torch.tensor(outcomes)
            medians = " | ".join(f"{each:.2f}" for each in (cosine, *table[:, :2].nanmedian(0).values))
            print(f"| {steps} | {size} | {medians} | {' | '.join(f'{each:.0%}' for each in table[:, 2:].mean(0))} |")


if __name__ == "__main__":
    main()
