"""Under torchrun, a streamed data set is not sharded, so all ranks read the same rows, though their dropout differs."""

from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FIXED, report, table
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

torch.manual_seed(0)
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
(x, y), held = table(8000)


class Rows(IterableDataset):
    def __iter__(self):
        shard = slice(dist.get_rank(), None, dist.get_world_size()) if FIXED else slice(None)
        return zip(x[shard], y[shard], strict=True)


net = nn.Sequential(nn.Linear(12, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 1), nn.Flatten(0))
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for features, targets in islice(DataLoader(Rows(), batch_size=6), 250):
    optimizer.zero_grad()
    F.mse_loss(model(features), targets).backward()
    optimizer.step()
if dist.get_rank() == 0:
    report(net, *held, F.mse_loss)
dist.destroy_process_group()
