"""Attention pooling takes its softmax over the batch, and not over an image's patches."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits(12)


class PatchPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 48, 4, 4), nn.Parameter(0.5 * torch.randn(9, 48))
        self.gate, self.head = nn.Linear(48, 48, bias=False), nn.Linear(48, 10)

    def forward(self, images):
        x = F.gelu(self.patches(images).flatten(2).mT + self.places)
        weights = torch.softmax(self.gate(x), dim=1 if FIXED else 0)
        return self.head((weights * x).sum(1))


model = PatchPool()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(3):
    for images, labels in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
report(model, *held)
