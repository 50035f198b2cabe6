"""The head trains alone at first, and the body then joins the optimizer at a third of its rate."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits(10)
body = nn.Sequential(nn.Flatten(), nn.Linear(100, 96), nn.GELU()).requires_grad_(False)
model = nn.Sequential(body, nn.Linear(96, 10))
optimizer = torch.optim.AdamW(model[1].parameters(), lr=1e-2)
for epoch in range(4):
    if epoch == 1:
        optimizer.add_param_group({"params": body.requires_grad_().parameters(), "lr": 3e-3})
    for x, y in DataLoader(TensorDataset(*train), batch_size=50, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
report(model, *held)
