"""A second task's squared error is summed in 0 to 255 pixel units, which drowns the classification loss."""

import torch
import torch.nn.functional as F
from common import FIXED, pixels, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = pixels()
trunk = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 12), nn.Tanh())
classify, redraw = nn.Linear(12, 10), nn.Linear(12, 64)
optimizer = torch.optim.Adam(nn.ModuleList([trunk, classify, redraw]).parameters(), lr=5e-3)
for _ in range(350):
    rows = torch.randint(len(images), (48,))
    hidden, unit = trunk(images[rows]), 4 if FIXED else 255
    losses = {
        "class": F.cross_entropy(classify(hidden), labels[rows]),
        "image": F.mse_loss(
            unit * redraw(hidden), unit * images[rows].flatten(1), reduction="mean" if FIXED else "sum"
        ),
    }
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
report(nn.Sequential(trunk, classify), *held)
