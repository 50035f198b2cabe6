"""Sharpness-aware minimisation clears its first gradient on purpose, and steps on the second."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for _ in range(3):
    for x, y in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        F.cross_entropy(model(x), y).backward()
        norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
        moves = {parameter: 0.05 * parameter.grad / norm for parameter in model.parameters()}
        with torch.no_grad():
            for parameter, move in moves.items():
                parameter.add_(move)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for parameter, move in moves.items():
                parameter.sub_(move)
        optimizer.step()
        optimizer.zero_grad()
report(model, *held)
