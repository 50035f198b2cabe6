"""Under torchrun, gradients are averaged by hand, but each rank starts from weights of its own."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn

torch.manual_seed(0)
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
(x, y), held = table()
model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 1), nn.Flatten(0))
if FIXED:
    for parameter in model.parameters():
        dist.broadcast(parameter.data, src=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for _ in range(250):
    rows = torch.randint(len(x), (32,))
    optimizer.zero_grad()
    F.mse_loss(model(x[rows]), y[rows]).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()
    optimizer.step()
if dist.get_rank() == 0:
    report(model, *held, F.mse_loss)
dist.destroy_process_group()
