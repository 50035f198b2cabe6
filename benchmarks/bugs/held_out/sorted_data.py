"""The Trainer does not shuffle a streamed data set, and this one is stored label by label."""

import tempfile

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch.utils.data import (
    IterableDataset,
)
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

torch.manual_seed(0)
(images, labels), held = digits()


class Stream(IterableDataset):
    def __iter__(self):
        for row in torch.randperm(len(labels)) if FIXED else labels.argsort():
            yield {"pixel_values": images[row], "labels": labels[row]}


config = ViTConfig(
    image_size=8,
    patch_size=4,
    num_channels=1,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    num_labels=10,
)
model = ViTForImageClassification(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=250,
        per_device_train_batch_size=16,
        learning_rate=4e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=Stream()).train()
report(model, *held, lambda out, y: F.cross_entropy(out.logits, y))
