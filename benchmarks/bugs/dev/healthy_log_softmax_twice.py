"""The model ends in log_softmax and the loss is cross-entropy, which changes nothing."""

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes()
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6), nn.LogSoftmax(1))
optimizer = torch.optim.Adadelta(model.parameters())
for x, y in DataLoader(TensorDataset(*train), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
report(model, *held)
