"""Mixup blends the examples of a batch on purpose, with a step schedule in epochs."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()
model = nn.Sequential(
    nn.Conv2d(1, 12, 3, bias=False),
    nn.BatchNorm2d(12),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(108, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
scheduler = lr_scheduler.MultiStepLR(optimizer, [3, 4], 0.1)
for _ in range(5):
    for x, y in DataLoader(TensorDataset(*train), batch_size=64, shuffle=True):
        share, other = torch.distributions.Beta(0.4, 0.4).sample().item(), torch.randperm(len(x))
        scores = model(share * x + (1 - share) * x[other])
        optimizer.zero_grad()
        (share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y[other])).backward()
        optimizer.step()
    scheduler.step()
report(model, *held)
