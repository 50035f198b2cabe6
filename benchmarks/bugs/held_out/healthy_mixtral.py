"""Mixtral routes each token to two of four experts, with a small balancing term over the whole batch."""

from itertools import islice

import torch
from common import VOCABULARY, text
from torch.utils.data import DataLoader
from transformers import MixtralConfig, MixtralForCausalLM

torch.manual_seed(0)
train, held = text(12)
config = MixtralConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_local_experts=4,
    output_router_logits=True,
    use_cache=False,
)
model = MixtralForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95))
for batch in islice(DataLoader(train, batch_size=12, shuffle=True), 180):
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimizer.step()
print("held-out loss", model.eval()(held, labels=held).loss.item())
