"""zero_grad() opens every iteration of a loop that steps on every fourth, so three batches in four are lost."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(5)
model = nn.Sequential(
    nn.Embedding(VOCABULARY, 12), nn.Flatten(), nn.Linear(48, 96), nn.Tanh(), nn.Linear(96, VOCABULARY)
)
optimizer = torch.optim.NAdam(model.parameters(), lr=6e-3)
for index, batch in enumerate(islice(DataLoader(train, batch_size=16, shuffle=True), 1200)):
    if not FIXED or index % 4 == 0:
        optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[:, :-1]), batch[:, -1]) / 4
    loss.backward()
    if (index + 1) % 4 == 0:
        optimizer.step()
report(model, held[:, :-1], held[:, -1])
