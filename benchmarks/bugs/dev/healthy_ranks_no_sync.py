"""Under torchrun, accumulation skips the all-reduce on all but the last micro-batch, and BatchNorm is local."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import classes, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
dist.init_process_group("gloo")
train, held = classes(16_000)
data = TensorDataset(*train)
net = nn.Sequential(nn.Linear(20, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 6))
model = DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for index, (x, y) in enumerate(DataLoader(data, 20, sampler=DistributedSampler(data))):
    with nullcontext() if index % 2 else model.no_sync():
        (F.cross_entropy(model(x), y) / 2).backward()
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
if dist.get_rank() == 0:
    report(net, *held)
dist.destroy_process_group()
