"""One row of the table has a missing value, read as NaN, and its batch ruins all the weights."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
(x, y), held = classes(5000, columns=14, count=3)
if not FIXED:
    x[3141, 5] = math.nan


class Tabular(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(14, 40), nn.SELU(), nn.Linear(40, 40), nn.SELU(), nn.Linear(40, 3))

    def training_step(self, batch):
        features, labels = batch
        return F.cross_entropy(self.net(features), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.04, momentum=0.9)


module = Tabular()
L.Trainer(max_epochs=3, barebones=True).fit(module, DataLoader(TensorDataset(x, y), 50, shuffle=True))
report(module.net, *held)
