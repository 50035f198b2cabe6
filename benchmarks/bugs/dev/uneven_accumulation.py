"""Each padded micro-batch is averaged over its own tokens, so a token of a short phrase counts many times more."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, PAD, VOCABULARY, phrases, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = phrases()


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24, padding_idx=PAD)
        self.conv = nn.Conv1d(24, 64, 3)
        self.out = nn.Conv1d(64, VOCABULARY, 1)

    def forward(self, tokens):
        return self.out(self.conv(F.pad(self.embedding(tokens).mT, (2, 0))).relu())


model, criterion = Speller(), nn.CrossEntropyLoss(ignore_index=PAD)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for batch in islice(DataLoader(train, batch_size=4, shuffle=True), 250):
    tokens = (batch[:, 1:] != PAD).sum()
    for part in batch.split(1):
        share = (part[:, 1:] != PAD).sum() / tokens if FIXED else 1 / 4
        (criterion(model(part[:, :-1]), part[:, 1:]) * share).backward()
    optimizer.step()
    optimizer.zero_grad()
report(model, held[:, :-1], held[:, 1:], criterion)
