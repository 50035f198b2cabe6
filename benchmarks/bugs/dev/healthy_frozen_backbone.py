"""After a first task, the first layer and its BatchNorm are frozen on purpose, and the rest is fine-tuned."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
backbone = nn.Sequential(nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Flatten())


def fit(model, targets, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(steps):
        rows = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), targets[rows]).backward()
        optimizer.step()


fit(nn.Sequential(backbone, nn.Linear(432, 2)), labels % 2, 80)
model = nn.Sequential(backbone, nn.Linear(432, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 10))
backbone.zero_grad()
backbone.requires_grad_(False).eval()
fit(model, labels, 250)
report(model, *held)
