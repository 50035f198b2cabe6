"""A hand-written layer draws its weights from N(0, 1), with no division by the root of its width."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits(14)


class Dense(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) * (inputs**-0.5 if FIXED else 1))
        self.b = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.w + self.b


model = nn.Sequential(nn.Flatten(), Dense(196, 128), nn.Tanh(), Dense(128, 128), nn.Tanh(), Dense(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.15)
for _ in range(400):
    rows = torch.randint(len(images), (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()
report(model, *held)
