"""A ResNet is tested in train mode, so BatchNorm uses the test batches' statistics, and keeps them."""

import torch
from common import FIXED, digits
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification

torch.manual_seed(0)
train, held = digits(14)
order = held.labels.argsort()[::2]
test_loader = DataLoader(TensorDataset(held.images[order], held.labels[order]), batch_size=50)
config = ResNetConfig(
    num_channels=1, embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic", num_labels=10
)
model = ResNetForImageClassification(config)
optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)


def run_epoch(loader, is_training):
    model.train(is_training or not FIXED)
    total = 0.0
    for images, labels in loader:
        with torch.set_grad_enabled(is_training):
            loss = model(images, labels=labels).loss
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item()
    return total / len(loader)


for _ in range(4):
    run_epoch(DataLoader(TensorDataset(*train), 24, sampler=torch.randperm(4000)[:1200].tolist()), True)
    print("held-out loss", run_epoch(test_loader, False))
