"""A VQ-VAE passes its gradient straight through the nearest code, and some codes are never used."""

import torch
import torch.nn.functional as F
from common import digits
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = digits()
encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 16), nn.Unflatten(1, (4, 4)))
decoder = nn.Sequential(nn.Flatten(), nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 64))
codebook = nn.Embedding(32, 4)
nn.init.uniform_(codebook.weight, -0.3, 0.3)
optimizer = torch.optim.Adam(nn.ModuleList([encoder, decoder, codebook]).parameters(), lr=3e-3)


def loss_of(x):
    latent = encoder(x)
    codes = codebook(torch.cdist(latent, codebook.weight).argmin(-1))
    error = F.mse_loss(decoder(latent + (codes - latent).detach()), x.flatten(1))
    return error + F.mse_loss(codes, latent.detach()) + 0.25 * F.mse_loss(latent, codes.detach())


for _ in range(4):
    for batch in DataLoader(images, batch_size=48, shuffle=True):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
print("held-out loss", loss_of(held).item())
