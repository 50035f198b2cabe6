"""A rate of 0.1, kept from an SGD recipe, is far too high for RMSprop."""

import lightning as L
import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()


class Mixer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, 96),
            nn.LayerNorm(96),
            nn.Tanh(),
            nn.Linear(96, 96),
            nn.LayerNorm(96),
            nn.Tanh(),
            nn.Linear(96, 10),
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=2e-3 if FIXED else 0.1)


module = Mixer()
L.Trainer(max_epochs=3, barebones=True).fit(module, DataLoader(TensorDataset(*train), 32, shuffle=True))
report(module.net, *held)
