"""Lightning in mixed bfloat16, with accumulation, clipping and a one-cycle schedule."""

import lightning as L
import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = classes(16_000, count=5)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


module = Classifier()
trainer = L.Trainer(
    max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=3, gradient_clip_val=0.5, barebones=True
)
trainer.fit(module, DataLoader(TensorDataset(*train), 24, shuffle=True))
report(module.net, *held)
