"""A network is trained from scratch at a fine-tuning rate of 2e-5."""

import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes(16_000, columns=32, count=10)
model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3 if FIXED else 2e-5)
for x, y in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
report(model, *held)
