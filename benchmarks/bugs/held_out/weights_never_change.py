"""The gradients are zeroed between backward() and step(), so each step adds nothing."""

import torch
import torch.nn.functional as F
from common import FIXED, ratings, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = ratings(count=50)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = (nn.Parameter(0.3 * torch.randn(50, 6)) for _ in range(2))

    def forward(self, pairs):
        return (self.users[pairs[:, 0]] * self.items[pairs[:, 1]]).sum(1)


def update(loss):
    if FIXED:
        optimizer.zero_grad()
    loss.backward()
    if not FIXED:
        optimizer.zero_grad()
    optimizer.step()


model = Factors()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
for pairs, scores in DataLoader(TensorDataset(*train), batch_size=100, shuffle=True):
    update(F.mse_loss(model(pairs), scores))
report(model, *held, F.mse_loss)
