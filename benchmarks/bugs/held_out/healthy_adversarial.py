"""Adversarial training makes its attack in eval mode with a backward pass, whose gradients it then clears."""

import torch
import torch.nn.functional as F
from common import pixels, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = pixels()
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 80), nn.BatchNorm1d(80), nn.ReLU(), nn.Linear(80, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.08, momentum=0.9)
for _ in range(3):
    for x, y in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        model.eval()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        attacked = (x + 0.02 * x.grad.sign()).clamp(0, 1).detach()
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(attacked), y).backward()
        optimizer.step()
report(model, *held)
