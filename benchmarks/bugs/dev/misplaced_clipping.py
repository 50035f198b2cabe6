"""Gradients are clipped while GradScaler's factor is still on them, so unscaling then shrinks them to nothing."""

import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes()
model = nn.Sequential(nn.Linear(20, 48), nn.Mish(), nn.Linear(48, 6))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)
for inputs, labels in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(inputs), labels)
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
report(model, *held)
