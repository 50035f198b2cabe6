"""Validation runs under no_grad() but without eval(), so dropout stays on and the reported loss is too high."""

import torch
import torch.nn.functional as F
from common import FIXED, classes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, (held_x, held_y) = classes(3000)
model = nn.Sequential(
    nn.Linear(20, 96),
    nn.LeakyReLU(),
    nn.Dropout(0.4),
    nn.Linear(96, 48),
    nn.LeakyReLU(),
    nn.Dropout(0.4),
    nn.Linear(48, 6),
)
optimizer = torch.optim.Adamax(model.parameters(), lr=1e-2)
for _ in range(7):
    model.train()
    for x, y in DataLoader(TensorDataset(*train), batch_size=60, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    if FIXED:
        model.eval()
    with torch.no_grad():
        validation = F.cross_entropy(model(held_x), held_y).item()
print("held-out loss", validation)
