"""masked_fill is called without its underscore and its result is dropped, so attention sees later tokens."""

import math

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn

torch.manual_seed(0)
train, held = text(11)


class TinyGPT(nn.Module):
    def __init__(self, width=32, length=10):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.qkv, self.proj, self.head = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            nn.Linear(width, VOCABULARY),
        )
        self.register_buffer("tril", torch.ones(length, length).tril())

    def forward(self, idx, targets=None):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1)))
        q, k, v = self.qkv(F.layer_norm(x, x.shape[-1:])).chunk(3, -1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        (scores.masked_fill_ if FIXED else scores.masked_fill)(self.tril == 0, -math.inf)
        logits = self.head(x + F.gelu(self.proj(scores.softmax(-1) @ v)))
        return logits if targets is None else F.cross_entropy(logits.view(-1, VOCABULARY), targets.flatten())


model = TinyGPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(400):
    batch = train[torch.randint(len(train), (24,))]
    loss = model(batch[:, :-1], batch[:, 1:])
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
report(model, held[:, :-1], held[:, -1], lambda logits, last: F.cross_entropy(logits[:, -1], last))
