"""T5 continues a text, with Adafactor. Its encoder reads in both directions, and its embeddings start at N(0, 1)."""

from itertools import islice

import torch
from common import PAD, VOCABULARY, text
from torch.utils.data import DataLoader
from transformers import Adafactor, T5Config, T5ForConditionalGeneration

torch.manual_seed(0)
train, held = text(12)
config = T5Config(
    vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=PAD
)
model = T5ForConditionalGeneration(config)
optimizer = Adafactor(model.parameters(), lr=1e-2, relative_step=False, scale_parameter=False)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 150):
    model(batch[:, :6], labels=batch[:, 6:].contiguous()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("held-out loss", model.eval()(held[:, :6], labels=held[:, 6:].contiguous()).loss.item())
