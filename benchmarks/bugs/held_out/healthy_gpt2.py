"""GPT-2 under the Trainer, with a cosine schedule, a warm-up and validation."""

import tempfile

import torch
from common import MASK, VOCABULARY, text
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
train, held = ([{"input_ids": row, "labels": row} for row in part[:2400]] for part in text(16))
config = GPT2Config(
    vocab_size=VOCABULARY, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=MASK, eos_token_id=MASK
)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=180,
        learning_rate=6e-3,
        lr_scheduler_type="cosine",
        warmup_steps=20,
        weight_decay=0.1,
        eval_strategy="steps",
        eval_steps=60,
        per_device_eval_batch_size=250,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=train, eval_dataset=held)
    trainer.train()
    print("held-out loss", trainer.evaluate()["eval_loss"])
