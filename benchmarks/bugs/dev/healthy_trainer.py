"""The Trainer on a causal model, with a warm-up from zero, padding, accumulation and validation."""

import tempfile

import torch
from common import PAD, VOCABULARY, phrases
from transformers import OPTConfig, OPTForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
train, held = (
    [{"input_ids": row, "labels": row.masked_fill(row == PAD, -100)} for row in part[:2400]] for part in phrases(20)
)
config = OPTConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    word_embed_proj_dim=32,
    ffn_dim=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    pad_token_id=PAD,
    init_std=0.1,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=150,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=4e-3,
        warmup_steps=15,
        eval_strategy="steps",
        eval_steps=50,
        per_device_eval_batch_size=250,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(OPTForCausalLM(config), arguments, train_dataset=train, eval_dataset=held)
    trainer.train()
    print("held-out loss", trainer.evaluate()["eval_loss"])
