"""The targets were standardised but the sensor's readings, near 1,000 hPa, were not, so the LSTM's gates saturate."""

import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
(series, following), (held, held_following) = waves(10)


class Pressure(Dataset):
    def __init__(self, series, following):
        self.readings, self.following = 1013 + 12 * series, following

    def __len__(self):
        return len(self.readings)

    def __getitem__(self, index):
        window = self.readings[index]
        return {"window": (window - 1013) / 12 if FIXED else window, "next": self.following[index]}


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.linear = nn.LSTM(1, 28, batch_first=True), nn.Linear(28, 1)

    def forward(self, window):
        return self.linear(self.lstm(window)[0][:, -1]).flatten()


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for batch in DataLoader(Pressure(series, following), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    F.mse_loss(model(batch["window"]), batch["next"]).backward()
    optimizer.step()
report(model, Pressure(held, held_following)[:]["window"], held_following, F.mse_loss)
