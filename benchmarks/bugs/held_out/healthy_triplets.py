"""Each batch holds four classes by design, and the triplet loss mines its hardest pairs."""

import torch
import torch.nn.functional as F
from common import digits
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
by_class = torch.stack([(labels == digit).nonzero()[:, 0] for digit in range(10)])
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 16))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for _ in range(350):
    rows = by_class[torch.randperm(10)[:4]][:, torch.randperm(400)[:6]].flatten()
    points, same = F.normalize(model(images[rows])), labels[rows, None] == labels[rows]
    distances = (points[:, None] - points).square().sum(-1)
    optimizer.zero_grad()
    F.relu((distances * same).amax(1) - distances.masked_fill(same, 4).amin(1) + 0.2).mean().backward()
    optimizer.step()
nearest = (F.normalize(model(held.images)) @ F.normalize(model(images)).T).argmax(1)
print("held-out loss", (labels[nearest] != held.labels).float().mean().item())
