"""The classifier is replaced after the optimizer was built, so the new one keeps its random weights."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits(10)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 12, 3), nn.Hardswish(), nn.MaxPool2d(2), nn.Flatten())
        self.fc = nn.Linear(192, 100)

    def forward(self, x):
        return self.fc(self.features(x))


model = Net()
if FIXED:
    model.fc = nn.Linear(192, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
if not FIXED:
    model.fc = nn.Linear(192, 10)
for _ in range(3):
    for images, labels in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        model.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
report(model, *held)
