"""A convolutional language model pads both sides, so each position sees the letter that it must predict."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(13)


class ConvModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.convs = nn.ModuleList(nn.Conv1d(32, 32, 3) for _ in range(2))

    def forward(self, tokens):
        x = self.embedding(tokens).transpose(1, 2)
        for conv in self.convs:
            x = x + F.gelu(conv(F.pad(x, (2, 0) if FIXED else (1, 1))))
        return self.head(x.transpose(1, 2))


model = ConvModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 300):
    optimizer.zero_grad()
    F.cross_entropy(model(batch[:, :-1]).reshape(-1, VOCABULARY), batch[:, 1:].reshape(-1)).backward()
    optimizer.step()
report(model, held[:, :-1], held[:, -1], lambda scores, last: F.cross_entropy(scores[:, -1], last))
