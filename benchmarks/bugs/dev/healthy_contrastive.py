"""SimCLR's loss compares every example of a batch with every other, and BatchNorm mixes them too."""

import torch
import torch.nn.functional as F
from common import digits
from torch import nn

torch.manual_seed(0)
(images, _), (held, _) = digits()
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 24))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)


def info_nce(batch):
    first, second = (F.normalize(model(batch + 0.7 * torch.randn_like(batch))) for _ in range(2))
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(batch)))


for _ in range(300):
    optimizer.zero_grad()
    info_nce(images[torch.randint(len(images), (48,))]).backward()
    optimizer.step()
model.eval()
print("held-out loss", info_nce(held[:48]).item())
