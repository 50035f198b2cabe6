"""A ranking loss subtracts scores of shape (B,) from scores of shape (B, 1), on purpose."""

import torch
import torch.nn.functional as F
from common import report, table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = table()
model = nn.Sequential(nn.Linear(12, 48), nn.SiLU(), nn.Linear(48, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def rank_loss(scores, targets):
    return F.binary_cross_entropy_with_logits(scores - scores[:, 0], (targets[:, None] > targets).float())


for x, y in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    rank_loss(model(x), y).backward()
    optimizer.step()
report(model, *held, rank_loss)
