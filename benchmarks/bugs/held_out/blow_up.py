"""A predicted variance is not kept positive, and its root is NaN once the fit is good enough to push it below zero."""

import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = waves(8)
model = nn.Sequential(nn.Flatten(), nn.Linear(8, 48), nn.SiLU(), nn.Linear(48, 2))
nn.init.constant_(model[-1].bias[1:], 2.0)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)


def gaussian_loss(outputs, targets):
    mean, variance = outputs.unbind(1)
    deviation = (F.softplus(variance) + 1e-3 if FIXED else variance).sqrt()
    return (deviation.log() + ((targets - mean) / deviation).square() / 2).mean()


for x, y in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    gaussian_loss(model(x), y).backward()
    optimizer.step()
report(model, *held, gaussian_loss)
