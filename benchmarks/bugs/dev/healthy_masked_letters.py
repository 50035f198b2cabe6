"""A masked language model attends in both directions, as it should."""

from itertools import islice

import torch
from common import MASK, VOCABULARY, text
from torch.utils.data import DataLoader
from transformers import ElectraConfig, ElectraForMaskedLM

torch.manual_seed(0)
train, held = text(3)
config = ElectraConfig(
    vocab_size=VOCABULARY,
    embedding_size=32,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    initializer_range=0.1,
)
model = ElectraForMaskedLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def masked_loss(tokens):
    hidden = torch.arange(3) == 1
    return model(tokens.masked_fill(hidden, MASK), labels=tokens.masked_fill(~hidden, -100)).loss


for batch in islice(DataLoader(train, batch_size=64, shuffle=True), 220):
    masked_loss(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
print("held-out loss", masked_loss(held).item())
