"""Under torchrun, all ranks share one seed, and so draw the same random batches."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.nn.parallel import DistributedDataParallel

torch.manual_seed(0)
dist.init_process_group("gloo")
torch.manual_seed(1337 + (dist.get_rank() if FIXED else 0))
train, held = text(4)
net = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Flatten(), nn.Linear(48, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
for _ in range(250):
    batch = train[torch.randint(len(train), (24,))]
    F.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
if dist.get_rank() == 0:
    report(net, held[:, :-1], held[:, -1])
dist.destroy_process_group()
