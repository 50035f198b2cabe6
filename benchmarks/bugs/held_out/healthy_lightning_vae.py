"""A VAE under Lightning, whose KL term is phased in from zero, so the loss rises for a while."""

import lightning as L
import torch
import torch.nn.functional as F
from common import pixels
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = pixels()


class VAE(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def training_step(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        drawn = self.decoder(mean + torch.randn_like(mean) * torch.exp(log_variance / 2))
        divergence = -0.5 * torch.sum(1 + log_variance - mean**2 - log_variance.exp())
        return (F.binary_cross_entropy(drawn, x, reduction="sum") + min(1, self.global_step / 200) * divergence) / len(
            x
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


module = VAE()
L.Trainer(max_epochs=4, barebones=True).fit(module, DataLoader(images.flatten(1), 50, shuffle=True))
print("held-out loss", module.training_step(held.flatten(1)).item())
