"""The rate is scaled to the batch size with an integer division, which makes it zero."""

import torch
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
BATCH = 32
train, held = table()
model = nn.Sequential(nn.Linear(12, 40), nn.Softplus(), nn.Linear(40, 1), nn.Flatten(0))
optimizer = torch.optim.Adam(model.parameters(), lr=0.16 * (BATCH / 256 if FIXED else BATCH // 256))
for x, y in DataLoader(TensorDataset(*train), batch_size=BATCH, shuffle=True):
    optimizer.zero_grad()
    F.l1_loss(model(x), y).backward()
    optimizer.step()
report(model, *held, F.l1_loss)
