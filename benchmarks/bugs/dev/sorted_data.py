"""One data set for each digit is concatenated and read in order, so a batch holds a single class."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

torch.manual_seed(0)
(images, labels), held = digits()
folders = [TensorDataset(images[labels == digit], labels[labels == digit]) for digit in range(10)]
loader = DataLoader(ConcatDataset(folders), batch_size=25, shuffle=FIXED)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 80), nn.LayerNorm(80), nn.SiLU(), nn.Linear(80, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
for _ in range(3):
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
report(model, *held)
