"""Each residual branch ends in zeros, so its first layer has no gradient at the first step."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        nn.init.zeros_(self[-1].weight)

    def forward(self, x):
        return x + super().forward(x)


model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), Block(), Block(), nn.Linear(32, 10))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=300)
for _ in range(3):
    for x, y in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
report(model, *held)
