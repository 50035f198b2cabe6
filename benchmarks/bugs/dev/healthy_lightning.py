"""Lightning, with validation between epochs, clipping, and a schedule stepped once an epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, 10)
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.3)]


module = Classifier()
trainer = L.Trainer(
    max_epochs=5, gradient_clip_val=1.0, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(module, DataLoader(TensorDataset(*train), 64, shuffle=True), DataLoader(TensorDataset(*held), 250))
report(module.net, *held)
