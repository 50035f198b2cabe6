"""A small model is trained from scratch at the Trainer's default rate of 5e-5, which is meant for fine-tuning."""

import tempfile

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from transformers import Qwen2Config, Qwen2ForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
train, held = text(12)
config = Qwen2Config(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    use_cache=False,
)
model, options = Qwen2ForCausalLM(config), {"learning_rate": 1e-2} if FIXED else {}
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=300, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True, **options
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in train[:2400]]).train()
report(model, held[:, :-1], held[:, 1:], lambda out, y: F.cross_entropy(out.logits.mT, y))
