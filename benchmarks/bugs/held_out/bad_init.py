"""The output layer is tied to an embedding that keeps torch's N(0, 1) start, so the first logits are huge."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, held = text(10)


class TiedModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.wte, self.mix = nn.Embedding(VOCABULARY, width), nn.GRU(width, width, batch_first=True)
        self.norm, self.lm_head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight
        if FIXED:
            nn.init.normal_(self.wte.weight, std=0.05)

    def forward(self, tokens):
        x = self.wte(tokens)
        return self.lm_head(self.norm(x + self.mix(x)[0])).mT


model = TiedModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 260):
    optimizer.zero_grad()
    F.cross_entropy(model(batch[:, :-1]), batch[:, 1:]).backward()
    optimizer.step()
report(model, held[:, :-1], held[:, 1:])
