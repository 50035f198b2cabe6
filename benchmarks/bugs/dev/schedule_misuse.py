"""A cosine over the number of epochs is stepped after each batch, so the rate swings up and down and never settles."""

import torch
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
EPOCHS = 5
train, held = table(4000)
loader = DataLoader(TensorDataset(*train), batch_size=48, shuffle=True)
model = nn.Sequential(nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1), nn.Flatten(0))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS * len(loader) if FIXED else EPOCHS)


def train_epoch():
    for x, y in loader:
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


for _ in range(EPOCHS):
    train_epoch()
report(model, *held, F.mse_loss)
