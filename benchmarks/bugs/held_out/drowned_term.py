"""A sparse autoencoder sums its L1 penalty over the batch and averages its error, so the codes go to zero."""

import lightning as L
import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = digits()


class SparseAutoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return self.decode(F.softplus(self.encode(x), beta=5))

    def training_step(self, x):
        codes = F.softplus(self.encode(x), beta=5)
        sparsity = codes.abs().mean() if FIXED else codes.norm(p=1)
        return F.mse_loss(self.decode(codes), x) + 0.1 * sparsity

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


model = SparseAutoencoder()
L.Trainer(max_epochs=5, barebones=True).fit(model, DataLoader(images.flatten(1), 64, shuffle=True))
report(model, held.flatten(1), held.flatten(1), F.mse_loss)
