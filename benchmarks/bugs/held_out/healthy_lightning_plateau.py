"""Lightning with loader workers, validation, and a rate that is cut when the validation loss stalls."""

import lightning as L
import torch
import torch.nn.functional as F
from common import report, table
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = table(2500, columns=8)


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 48), nn.BatchNorm1d(48), nn.SiLU(), nn.Linear(48, 1), nn.Flatten(0))

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("validation", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=2e-2)
        schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "validation"}


module = Regressor()
loader = DataLoader(
    TensorDataset(*train), 64, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
trainer = L.Trainer(max_epochs=8, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(module, loader, DataLoader(TensorDataset(*held), 500))
report(module.net, *held, F.mse_loss)
