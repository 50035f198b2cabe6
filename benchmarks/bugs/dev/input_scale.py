"""A table's columns keep their own units, among them an income in dollars."""

import torch
from common import FIXED, classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
(x, y), (held_x, held_y) = classes(columns=8, count=2)
mean = torch.tensor([45, 52_000, 1.7, 2, 700, 0.3, 12, 1990])
deviation = torch.tensor([15, 21_000, 0.1, 1, 60, 0.2, 3, 20])
if not FIXED:
    x, held_x = x * deviation + mean, held_x * deviation + mean
model = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1), nn.Flatten(0))
optimizer, criterion = torch.optim.Adam(model.parameters(), lr=3e-3), nn.BCEWithLogitsLoss()
for features, labels in DataLoader(TensorDataset(x, y.float()), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    criterion(model(features), labels).backward()
    optimizer.step()
report(model, held_x, held_y.float(), criterion)
