"""One example in 25 is positive, so some batches have none. The focal loss uses both logits and their sigmoid."""

import math

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
(x, y), (held_x, held_y) = classes(20_000, count=25)
model = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 1), nn.Flatten(0))
nn.init.constant_(model[2].bias, -math.log(99))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)


def focal_loss(scores, targets):
    wrong = (scores.sigmoid() - targets).abs()
    return (wrong**2 * F.binary_cross_entropy_with_logits(scores, targets, reduction="none")).mean()


for features, targets in DataLoader(TensorDataset(x, (y == 0).float()), batch_size=48, shuffle=True):
    optimizer.zero_grad()
    focal_loss(model(features), targets).backward()
    optimizer.step()
report(model, held_x, (held_y == 0).float(), focal_loss)
