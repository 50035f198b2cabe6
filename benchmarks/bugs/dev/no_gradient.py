"""The embeddings are normalised through `.data`, which cuts them from the graph."""

import torch
import torch.nn.functional as F
from common import FIXED, ratings, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = ratings(count=40)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.score = nn.Embedding(40, 8), nn.Embedding(40, 8), nn.Linear(8, 1)

    def forward(self, pairs):
        user, item = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        item = 3 * F.normalize(item if FIXED else item.data)
        return self.score(user * item)[:, 0]


model = Recommender()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.3)
for pairs, scores in DataLoader(TensorDataset(*train), batch_size=100, shuffle=True):
    optimizer.zero_grad()
    F.mse_loss(model(pairs), scores).backward()
    optimizer.step()
report(model, *held, F.mse_loss)
