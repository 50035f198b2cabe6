"""Sparse embeddings and a dense head have an optimizer each, and share one loss."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(6)
embedding = nn.Embedding(VOCABULARY, 12, sparse=True)
head = nn.Sequential(nn.Flatten(), nn.Linear(60, 64), nn.ReLU(), nn.Linear(64, VOCABULARY))
optimizers = [torch.optim.SparseAdam(embedding.parameters(), lr=3e-2), torch.optim.Adam(head.parameters(), lr=5e-3)]
for batch in islice(DataLoader(train, batch_size=64, shuffle=True), 320):
    F.cross_entropy(head(embedding(batch[:, :-1])), batch[:, -1]).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
report(nn.Sequential(embedding, head), held[:, :-1], held[:, -1])
