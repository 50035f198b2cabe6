"""An ordinary training script with a fault, for `curv run examples/diverging.py`. It takes two minutes.

A residual MLP learns MNIST digits. One layer has a schedule of its own, which grows where it should decay.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curv_experiments.digits import load_digits


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Linear(28 * 28, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images.flatten(1))))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=15_000)
flags = parser.parse_args()

torch.manual_seed(0)
(images, labels), _ = load_digits(width=28)
model = Net(128)
faulty = list(model.blocks[2].down.parameters())
rest = [parameter for parameter in model.parameters() if parameter not in set(faulty)]
optimizer = torch.optim.SGD([{"params": rest}, {"params": faulty}], lr=0.02, momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.9999**step, lambda step: 1.001**step])

for step in range(flags.steps):
    chosen = torch.randint(len(images), (384,))
    noisy = images[chosen] + torch.randn(384, 1, 28, 28)
    loss = F.cross_entropy(model(noisy), labels[chosen], label_smoothing=0.1)
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 2000 == 0 or not loss.isfinite():
        print(f"step {step}: loss {loss.item():.3f}")
    if not loss.isfinite():
        break
