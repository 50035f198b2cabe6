"""Pixels arrive from 0 to 255, and the model's first operation standardises them."""

import torch
import torch.nn.functional as F
from common import pixels, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = (((255 * x).round(), y) for x, y in pixels(12))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 12, 4, 2), nn.Linear(300, 10)

    def forward(self, images):
        return self.fc(self.conv((images - 33) / 62).relu().flatten(1))


model = Net()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
for _ in range(3):
    for x, y in DataLoader(TensorDataset(*train), batch_size=36, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
report(model, *held)
