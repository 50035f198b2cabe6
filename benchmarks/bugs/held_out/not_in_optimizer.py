"""The hidden layers are kept in a plain list, so model.parameters() does not return them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = table(columns=16)


class Regressor(nn.Module):
    def __init__(self, widths):
        super().__init__()
        hidden = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
        self.hidden = nn.ModuleList(hidden) if FIXED else hidden
        self.norm, self.output = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], 1)

    def forward(self, x):
        for layer in self.hidden:
            x = F.elu(layer(x))
        return self.output(self.norm(x)).squeeze(-1)


model = Regressor([16, 48, 24])
optimizer = torch.optim.NAdam(model.parameters(), lr=5e-3)
for x, y in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
report(model, *held, F.mse_loss)
