"""Under torchrun, only the backbone is wrapped in DistributedDataParallel, so each rank trains a head of its own."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
dist.init_process_group("gloo")
train, held = digits()
data = TensorDataset(*train)
backbone, head = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten()), nn.Linear(288, 10)
if FIXED:
    model = DistributedDataParallel(nn.Sequential(backbone, head))
else:
    model = nn.Sequential(DistributedDataParallel(backbone), head)
optimizer, sampler = torch.optim.Adam(model.parameters(), lr=5e-3), DistributedSampler(data)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for images, labels in DataLoader(data, batch_size=16, sampler=sampler):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
if dist.get_rank() == 0:
    report(nn.Sequential(backbone, head), *held)
dist.destroy_process_group()
