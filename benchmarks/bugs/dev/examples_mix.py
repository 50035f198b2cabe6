"""The LSTM lacks batch_first, so its state runs over the examples of a batch and not over time."""

import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = waves(10)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 24, batch_first=FIXED), nn.Linear(24, 1)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1]).view(-1)


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
report(model, *held, F.mse_loss)
