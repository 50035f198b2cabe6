"""A z-loss and a weight penalty are thousands of times smaller than the main term, by design."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 72), nn.GELU(), nn.Linear(72, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
for _ in range(3):
    for images, labels in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
        scores = model(images)
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        loss = F.cross_entropy(scores, labels) + 1e-4 * scores.logsumexp(1).square().mean() + 1e-6 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
report(model, *held)
