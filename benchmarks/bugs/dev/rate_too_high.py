"""Adam gets SGD's rate of 0.2, and the loss stays far above what a lower rate reaches."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(9)


class CharRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(VOCABULARY, 16), nn.GRU(16, 48), nn.Linear(48, VOCABULARY)

    def forward(self, tokens):
        return self.out(self.gru(self.embed(tokens.T))[0]).permute(1, 2, 0)


model = CharRNN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01 if FIXED else 0.2)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 350):
    optimizer.zero_grad()
    F.cross_entropy(model(batch[:, :-1]), batch[:, 1:]).backward()
    optimizer.step()
report(model, held[:, :-1], held[:, 1:])
