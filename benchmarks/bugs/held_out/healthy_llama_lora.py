"""Llama is frozen but for LoRA adapters, whose second factors start at zero, and its output layer."""

from itertools import islice

import torch
from common import VOCABULARY, text
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
train, held = text(14)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    use_cache=False,
)
adapters = LoraConfig(
    r=4, lora_dropout=0.05, target_modules=["q_proj", "v_proj", "down_proj"], modules_to_save=["lm_head"]
)
model = get_peft_model(LlamaForCausalLM(config), adapters)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 220):
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("held-out loss", model.eval()(held, labels=held).loss.item())
