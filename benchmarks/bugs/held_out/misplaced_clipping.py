"""The gradients are clipped before backward() has computed them, so large ones pass."""

import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
(series, following), held = waves(16)
following = following + 0.05 * torch.distributions.StudentT(1.5).sample(following.shape).clamp(-40, 40)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.RNN(1, 32, nonlinearity="relu", batch_first=True), nn.Linear(32, 1)

    def forward(self, x):
        return self.out(self.rnn(x)[1][0])[:, 0]


model = Forecaster()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
for x, y in DataLoader(TensorDataset(series, following), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    if FIXED:
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    if not FIXED:
        loss.backward()
    optimizer.step()
report(model, *held, F.mse_loss)
