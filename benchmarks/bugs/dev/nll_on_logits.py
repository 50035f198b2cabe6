"""A graph network's raw scores go to nll_loss, which expects log-probabilities, so the loss falls without bound."""

import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn

torch.manual_seed(0)
(features, labels), _ = classes(400)
edges = (torch.rand(400, 400) < torch.where(labels[:, None] == labels, 0.02, 0.006)).float()
edges = edges + edges.T + torch.eye(400)
edges /= edges.sum(1, keepdim=True)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(20, 16), nn.Linear(16, 6)

    def forward(self, x):
        x = F.dropout(F.relu(edges @ self.first(x)), 0.3, self.training)
        x = edges @ self.second(x)
        return F.log_softmax(x, dim=1) if FIXED else x


model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
for _ in range(250):
    optimizer.zero_grad()
    F.nll_loss(model(features)[:300], labels[:300]).backward()
    optimizer.step()
report(model, features, labels, lambda scores, labels: F.cross_entropy(scores[300:], labels[300:]))
