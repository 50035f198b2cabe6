"""One parameter group's rate was typed as 3e-1 for 3e-3."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()
stem = nn.Sequential(nn.Conv2d(1, 12, 3), nn.GroupNorm(3, 12), nn.GELU(), nn.Flatten())
neck, head = nn.Linear(432, 48), nn.Linear(48, 10)
model = nn.Sequential(stem, neck, nn.Tanh(), head)
groups = [
    {"params": stem.parameters()},
    {"params": neck.parameters(), "lr": 3e-3 if FIXED else 3e-1},
    {"params": head.parameters()},
]
optimizer = torch.optim.AdamW(groups, lr=3e-3)
for _ in range(3):
    for images, labels in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
report(model, *held)
