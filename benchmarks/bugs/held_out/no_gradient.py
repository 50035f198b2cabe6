"""A codec rounds its latents with no straight-through estimator, so the encoder's gradient is zero."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = digits()


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.analysis = nn.Sequential(nn.Conv2d(1, 12, 4, 2, 1), nn.GELU(), nn.Conv2d(12, 4, 4, 2, 1))
        self.synthesis = nn.Sequential(
            nn.ConvTranspose2d(4, 12, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(12, 1, 4, 2, 1)
        )

    def forward(self, x):
        latent = 8 * self.analysis(x)
        rounded = latent + (latent.round() - latent).detach() if FIXED else torch.round(latent)
        return self.synthesis(rounded / 8)


model = Codec()
optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
for _ in range(2):
    for batch in DataLoader(images, batch_size=28, shuffle=True):
        optimizer.zero_grad()
        F.mse_loss(model(batch), batch).backward()
        optimizer.step()
report(model, held, held, F.mse_loss)
