"""A transformer's weights are created in bfloat16, and Adam's updates to its embeddings and norms are rounded away."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(9)


class Decoder(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, 32, dtype=dtype), nn.Embedding(8, 32, dtype=dtype)
        self.block = nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True, dtype=dtype)
        self.head = nn.Linear(32, VOCABULARY, dtype=dtype)

    def forward(self, tokens):
        future = torch.ones(8, 8, dtype=torch.bool).triu(1)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, future)).float().mT


model = Decoder(torch.float32 if FIXED else torch.bfloat16)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=350)
for batch in islice(DataLoader(train, batch_size=12, shuffle=True), 350):
    F.cross_entropy(model(batch[:, :-1]), batch[:, 1:]).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
report(model.float(), held[:, :-1], held[:, 1:])
