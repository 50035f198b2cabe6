"""ConvNeXt, whose residual branches start with a scale of 1e-6, with stochastic depth."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch.utils.data import DataLoader, TensorDataset
from transformers import ConvNextConfig, ConvNextForImageClassification

torch.manual_seed(0)
train, held = digits()
config = ConvNextConfig(
    num_channels=1, patch_size=2, num_stages=2, hidden_sizes=[12, 32], depths=[1, 1], drop_path_rate=0.1, num_labels=10
)
model = ConvNextForImageClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, weight_decay=0.05)
for images, labels in DataLoader(TensorDataset(*train), batch_size=20, shuffle=True):
    optimizer.zero_grad()
    model(images, labels=labels).loss.backward()
    optimizer.step()
report(model, *held, lambda out, y: F.cross_entropy(out.logits, y))
