"""Lightning steps a one-cycle schedule once an epoch by default, so the rate never leaves the start of its warm-up."""

import lightning as L
import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes(2400, columns=24, count=8)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 64), nn.PReLU(), nn.Linear(64, 8))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"} if FIXED else schedule]


module = Classifier()
L.Trainer(max_epochs=7, barebones=True).fit(module, DataLoader(TensorDataset(*train), 48, shuffle=True))
report(module.net, *held)
