"""A bidirectional GRU reads packed phrases of unequal length, and restores their masked letters."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import MASK, PAD, VOCABULARY, phrases
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = phrases(12)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, padding_idx=PAD)
        self.gru, self.out = nn.GRU(16, 24, bidirectional=True), nn.Linear(48, VOCABULARY)

    def forward(self, tokens):
        lengths, hidden = (tokens != PAD).sum(1), (torch.rand(tokens.shape) < 0.25) & (tokens != PAD)
        embedded = self.embedding(tokens.masked_fill(hidden, MASK))
        packed = nn.utils.rnn.pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=12)
        return F.cross_entropy(self.out(states[hidden]), tokens[hidden])


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for batch in islice(DataLoader(train, batch_size=24, shuffle=True), 220):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()
print("held-out loss", model(held).item())
