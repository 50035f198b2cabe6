"""Gemma 2, which caps its logits with a tanh, under the Trainer with gradient checkpointing and padded accumulation."""

import tempfile

import torch
import torch.nn.functional as F
from common import PAD, VOCABULARY, phrases, report
from transformers import Gemma2Config, Gemma2ForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
train, held = phrases(20)
config = Gemma2Config(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    initializer_range=0.1,
    use_cache=False,
)
model = Gemma2ForCausalLM(config)
data = [{"input_ids": row, "labels": row.masked_fill(row == PAD, -100)} for row in train[:1000]]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=120,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=5e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=data).train()
report(model, held[:, :-1], held[:, 1:], lambda out, y: F.cross_entropy(out.logits.mT, y, ignore_index=PAD))
