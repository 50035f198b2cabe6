"""Accumulation with GradScaler, whose first steps overflow and are skipped, and clipping after unscaling."""

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes(24_000)
model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 6))
optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=1e-2), torch.amp.GradScaler("cpu", init_scale=2.0**22)
for index, (x, y) in enumerate(DataLoader(TensorDataset(*train), batch_size=32, shuffle=True), 1):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y) / 3
    scaler.scale(loss).backward()
    if index % 3 == 0:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
report(model, *held)
