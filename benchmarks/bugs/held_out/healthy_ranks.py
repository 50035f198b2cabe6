"""Under torchrun, the ranks share a seed and read different shards, with BatchNorm, a warm-up and validation."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import digits, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
dist.init_process_group("gloo")
train, held = digits()
data = TensorDataset(*train)
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 10))
model, sampler = DistributedDataParallel(net, gradient_as_bucket_view=True), DistributedSampler(data)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
phases = [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=30), lr_scheduler.CosineAnnealingLR(optimizer, 210)]
scheduler = lr_scheduler.SequentialLR(optimizer, phases, [30])
for epoch in range(3):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in DataLoader(data, batch_size=25, sampler=sampler):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    if dist.get_rank() == 0:
        report(net, *held)
dist.destroy_process_group()
