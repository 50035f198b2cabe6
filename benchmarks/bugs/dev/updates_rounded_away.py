"""The model is cast to bfloat16 in place of autocast, and most of SGD's updates are below the weights' precision."""

import torch
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn

torch.manual_seed(0)
(x, y), (held_x, held_y) = table(60_000)
model = nn.Sequential(nn.Linear(12, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0))
if not FIXED:
    model.to(torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for rows in torch.randperm(len(x)).split(64):
    with torch.autocast("cpu", torch.bfloat16, enabled=FIXED):
        prediction = model(x[rows].bfloat16())
    optimizer.zero_grad()
    F.mse_loss(prediction.float(), y[rows]).backward()
    optimizer.step()
report(model.float(), held_x, held_y, F.mse_loss)
