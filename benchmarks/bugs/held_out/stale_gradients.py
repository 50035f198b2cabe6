"""With manual optimization Lightning no longer clears the gradients, and the step does not either."""

import lightning as L
import torch
import torch.nn.functional as F
from common import FIXED, report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = waves(12)


class Forecaster(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Conv1d(1, 12, 4), nn.GELU(), nn.Flatten(), nn.Linear(108, 1), nn.Flatten(0))

    def forward(self, series):
        return self.net(series.mT)

    def training_step(self, batch):
        optimizer = self.optimizers()
        if FIXED:
            optimizer.zero_grad()
        self.manual_backward(F.huber_loss(self(batch[0]), batch[1]))
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


model = Forecaster()
trainer = L.Trainer(max_epochs=1, barebones=True)
trainer.fit(model, DataLoader(TensorDataset(*train), 32, shuffle=True))
report(model, *held, F.mse_loss)
