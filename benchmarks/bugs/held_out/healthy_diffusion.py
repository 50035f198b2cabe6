"""A denoiser takes integer timesteps up to 1,000, starts with a zero output layer, and keeps an averaged copy."""

import torch
import torch.nn.functional as F
from common import digits
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = digits()
signal = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.time, self.outer = nn.Linear(64, 128), nn.Linear(16, 128), nn.Linear(128, 64)
        nn.init.zeros_(self.outer.weight)

    def forward(self, x, t):
        angles = t[:, None] * torch.logspace(0, -3, 8)
        return self.outer(F.silu(self.inner(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))))


def loss_of(net, clean):
    t, noise = torch.randint(1000, (len(clean),)), torch.randn(len(clean), 64)
    return F.mse_loss(net(signal[t, None].sqrt() * clean.flatten(1) + (1 - signal[t, None]).sqrt() * noise, t), noise)


model = Denoiser()
average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.95))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for _ in range(5):
    for batch in DataLoader(images, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        average.update_parameters(model)
print("held-out loss", loss_of(average, held).item())
