"""A network solves u'' = -9u. Its loss holds second derivatives, and boundary terms that fall to nearly nothing."""

import torch
import torch.nn.functional as F
from common import report
from torch import nn
from torch.optim import lr_scheduler

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
scheduler = lr_scheduler.ExponentialLR(optimizer, 0.997)
ends = torch.tensor([[-1.0], [0.5], [1.0]])
for _ in range(400):
    x = (2 * torch.rand(48, 1) - 1).requires_grad_()
    u = model(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    optimizer.zero_grad()
    ((bend / 9 + u).square().mean() + F.mse_loss(model(ends), torch.sin(3 * ends))).backward()
    optimizer.step()
    scheduler.step()
grid = torch.linspace(-1, 1, 100)[:, None]
report(model, grid, torch.sin(3 * grid), F.mse_loss)
