"""A group's multiplier of 2 is given as its rate, so one matrix of the model moves hundreds of times too fast."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

torch.manual_seed(0)
train, held = text(12)
config = GPTNeoXConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    use_cache=False,
)
model, rate = GPTNeoXForCausalLM(config), 4e-3
boosted = [value for name, value in model.named_parameters() if "dense_4h_to_h.weight" in name]
others = [value for name, value in model.named_parameters() if "dense_4h_to_h.weight" not in name]
optimizer = torch.optim.AdamW([{"params": others}, {"params": boosted, "lr": 2 * rate if FIXED else 2}], lr=rate)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 220):
    model(batch, labels=batch).loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()
report(model, held[:, :-1], held[:, 1:], lambda out, y: F.cross_entropy(out.logits.mT, y))
