"""A hand-written cross-entropy takes log(1 - sigmoid), which is infinite once the model is confident."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def one_against_rest(scores, labels):
    targets = F.one_hot(labels, 10).float()
    if FIXED:
        return F.binary_cross_entropy_with_logits(scores, targets)
    p = torch.sigmoid(scores)
    return -(targets * torch.log(p) + (1 - targets) * torch.log(1 - p)).mean()


for _ in range(350):
    rows = torch.randint(len(images), (64,))
    optimizer.zero_grad()
    one_against_rest(model(images[rows]), labels[rows]).backward()
    optimizer.step()
report(model, *held, one_against_rest)
