"""Ranks that hold different weights or read the same batches are named from their logs alone."""

from contextlib import nullcontext

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from followed import following
from torch import nn
from torch.distributed.nn import all_reduce
from torch.nn.parallel import DistributedDataParallel

from curv._checks.finding import Finding
from curv._checks.registry import RANK_CHECKS
from curv._logs.folders import rank_logs
from curv._logs.history import read_history
from curv._logs.tags import NOTES

DIVERGE, SAME_DATA = "ranks-diverge", "ranks-same-data"
# The words of a case say what its loop does. Beside it are the check that finds it, and a part of the advice.
CASES = {
    "ddp": None,
    "ddp global-loss": None,
    "average-gradients": None,
    "average-weights": None,
    "own-start": None,
    "own-rate same-data": None,
    "ddp around": (DIVERGE, "not through its .module"),
    "ddp no-sync": (DIVERGE, "no_sync"),
    "ddp own-rate": (DIVERGE, "different learning rates"),
    "ddp outside": (DIVERGE, "not inside DDP"),
    "nothing": (DIVERGE, "Wrap the model"),
    "average-gradients own-start": (DIVERGE, "Broadcast"),
    "ddp same-data": (SAME_DATA, "DistributedSampler"),
    "average-gradients same-data": (SAME_DATA, "DistributedSampler"),
}


def train(rank, words):
    torch.manual_seed(rank if "own-start" in words else 0)
    body, head = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.Tanh()), nn.Linear(8, 3)
    model = body if "outside" in words else nn.Sequential(body, head)
    wrapped = DistributedDataParallel(model) if "ddp" in words else model
    parameters = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, 0.1 * (1 + rank * ("own-rate" in words)))
    data = torch.Generator().manual_seed(0 if "same-data" in words else rank)
    torch.manual_seed(rank)
    for step in range(16):
        x = torch.randn(8, 5, generator=data)
        optimizer.zero_grad()
        with wrapped.no_sync() if "no-sync" in words else nullcontext():
            output = (model if "around" in words else wrapped)(x)
            loss = F.mse_loss(head(output) if "outside" in words else output, x[:, :3])
            (all_reduce(loss) if "global-loss" in words else loss).backward()
        for value in parameters if "average-gradients" in words else ():
            dist.all_reduce(value.grad)
        optimizer.step()
        for value in parameters if "average-weights" in words and step % 6 == 5 else ():
            dist.all_reduce(value.data.div_(2))


def all_cases(rank, world_size, folder):
    for case in CASES:
        with following(folder / case, rank=rank, ranks=world_size):
            train(rank, case.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ranks.run(all_cases, folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks(folder, case):
    histories = {rank: read_history(path) for rank, path in rank_logs(folder / case).items()}
    assert len(histories) == 2 and not any(NOTES in each.details for each in histories.values())
    answers = {name: check(histories) for name, check in RANK_CHECKS.items()}
    found = {name: answer for name, answer in answers.items() if isinstance(answer, Finding)}
    if CASES[case]:
        name, advice = CASES[case]
        assert list(found) == [name] and advice in found[name].advice and found[name].step == 0
    else:
        assert not found and ("own" in case or answers[DIVERGE] is None)
