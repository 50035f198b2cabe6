"""Forecasts of shape (B,) meet targets of shape (B, 1) in the Huber loss, so each is compared with every target."""

import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
(series, following), held = waves(8)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(1, 20, batch_first=True), nn.Linear(20, 1)

    def forward(self, x):
        return self.out(self.gru(x)[0][:, -1]).squeeze()


model = Forecaster()
optimizer = torch.optim.RAdam(model.parameters(), lr=3e-2)
for x, y in DataLoader(TensorDataset(series, following.reshape(-1, 1)), batch_size=40, shuffle=True):
    optimizer.zero_grad()
    F.smooth_l1_loss(model(x), y[:, 0] if FIXED else y).backward()
    optimizer.step()
report(model, *held, F.mse_loss)
