"""BERT tells padded phrases from reversed ones, with no weight decay on biases and norms."""

from itertools import islice

import torch
from common import PAD, VOCABULARY, phrases
from torch import nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

torch.manual_seed(0)
train, held = phrases(12)
config = BertConfig(
    vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
model = BertForSequenceClassification(config)
groups = [
    {"params": [value for value in model.parameters() if (value.ndim > 1) == decays], "weight_decay": 0.01 * decays}
    for decays in (True, False)
]
optimizer = torch.optim.AdamW(groups, lr=3e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, 20, 220)


def loss_of(tokens):
    labels = torch.randint(2, (len(tokens),))
    tokens = torch.where(labels[:, None] == 1, tokens.flip(1), tokens)
    return model(tokens, attention_mask=tokens != PAD, labels=labels).loss


for batch in islice(DataLoader(train, batch_size=24, shuffle=True), 220):
    loss_of(batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    model.zero_grad()
model.eval()
print("held-out loss", loss_of(held).item())
