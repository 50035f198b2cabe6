"""Printing a sample switches GPT-2 to eval mode, and its dropout stays off for the rest of the run."""

import torch
import torch.nn.functional as F
from common import FIXED, MASK, PAD, VOCABULARY, report, text
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
train, held = text(16)
config = GPT2Config(
    vocab_size=VOCABULARY, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=MASK, eos_token_id=MASK
)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
model.train()
for epoch in range(35):
    for batch in DataLoader(train[:128], batch_size=16, shuffle=True):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if epoch % 10 == 4:
        print(model.eval().generate(held[:1, :4], max_new_tokens=4, pad_token_id=PAD))
        if FIXED:
            model.train()
report(model, held[:, :-1], held[:, 1:], lambda out, y: F.cross_entropy(out.logits.mT, y))
