"""A Trainer's own compute_loss ignores num_items_in_batch, and takes each padded micro-batch's mean."""

import tempfile

import torch
import torch.nn.functional as F
from common import FIXED, PAD, VOCABULARY, phrases, report
from transformers import MistralConfig, MistralForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
train, held = phrases(40)
config = MistralConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    use_cache=False,
)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores, targets = model(inputs["input_ids"]).logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        if FIXED:
            return F.cross_entropy(scores, targets, reduction="sum") / num_items_in_batch
        return F.cross_entropy(scores, targets) / self.args.gradient_accumulation_steps


model = MistralForCausalLM(config)
data = [{"input_ids": row, "labels": row.masked_fill(row == PAD, -100)} for row in train[:1200]]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=130,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        learning_rate=8e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    OwnLoss(model, arguments, train_dataset=data).train()
report(model, held[:, :-1], held[:, 1:], lambda out, y: F.cross_entropy(out.logits.mT, y, ignore_index=PAD))
