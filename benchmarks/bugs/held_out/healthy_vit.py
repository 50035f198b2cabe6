"""ViT under the Trainer, with label smoothing and accumulation."""

import tempfile

import torch
import torch.nn.functional as F
from common import digits, report
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

torch.manual_seed(0)
train, held = digits(12)
config = ViTConfig(
    image_size=12,
    patch_size=6,
    num_channels=1,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    intermediate_size=64,
    num_labels=10,
)
model, data = ViTForImageClassification(config), [{"pixel_values": x, "labels": y} for x, y in zip(*train, strict=True)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=14,
        gradient_accumulation_steps=2,
        learning_rate=5e-3,
        label_smoothing_factor=0.1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=data).train()
report(model, *held, lambda out, y: F.cross_entropy(out.logits, y))
