"""A helper zeroes the gradients before each task's backward pass, so the step sees the last task alone."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
trunk = nn.Sequential(nn.Conv2d(1, 10, 3), nn.ReLU(), nn.Flatten(), nn.Linear(360, 32), nn.ReLU())
heads = nn.ModuleDict({"digit": nn.Linear(32, 10), "parity": nn.Linear(32, 2)})
model = nn.ModuleList([trunk, heads])
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)


def backward_task(name, targets):
    if not FIXED:
        model.zero_grad(set_to_none=False)
    rows = torch.randint(len(images), (24,))
    F.cross_entropy(heads[name](trunk(images[rows])), targets[rows]).backward()


for _ in range(260):
    backward_task("digit", labels)
    backward_task("parity", labels % 2)
    optimizer.step()
    model.zero_grad(set_to_none=False)
report(nn.Sequential(trunk, heads["digit"]), *held)
