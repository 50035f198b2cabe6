"""Models for the Monitor's tests, and their noise scale from a loop of plain float64 backward passes."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.ReLU(inplace=True), nn.Linear(7, 3))


def examples(n=8, seed=0):
    """Alike enough that the mean gradient stands out from the noise."""
    generator = torch.Generator().manual_seed(seed)
    return 1 + 0.5 * torch.randn(n, 5, generator=generator), torch.zeros(n, dtype=torch.long)


class LanguageModel(nn.Module):
    """With a tied head, positions that are broadcast over the batch, and a layer that runs twice."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.words, self.places = nn.Embedding(11, 6), nn.Embedding(8, 6)
        self.block = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.twice(x) if self.reentrant is None else checkpoint(self.twice, x, use_reentrant=self.reentrant)
        return self.head(x).mT

    def twice(self, x):
        return x + self.block(x + self.block(x))


def sequences(n=8):
    """As long as the batch is large, which hides a wrong batch axis from the shapes."""
    ids = torch.randint(3, (n, 8), generator=torch.Generator().manual_seed(0))
    return ids, torch.full_like(ids, 5)


def gradients(model, batch, loss=F.cross_entropy, size=1):
    """{name: (groups, P)} for consecutive groups of `size` examples. The model must not be monitored."""
    model = copy.deepcopy(model).double()
    inputs, targets = (part.double() if part.is_floating_point() else part for part in batch)
    rows = {name: [] for name, value in model.named_parameters() if value.requires_grad}
    for x, y in zip(inputs.split(size), targets.split(size), strict=True):
        model.zero_grad()
        loss(model(x), y).backward()
        for name, each in rows.items():
            each.append(model.get_parameter(name).grad.to_dense().flatten().clone())
    return {name: torch.stack(each) for name, each in rows.items()}


def moments(rows, size=1):
    """tr Σ as a sample variance, and ‖∇L‖² as the mean product of two different rows."""
    g = torch.cat(list(rows.values()), 1) if isinstance(rows, dict) else rows
    return torch.stack([size * g.var(0).sum(), (g @ g.T)[~torch.eye(len(g), dtype=torch.bool)].mean()])


def noise_scale(*steps, size=1):
    variance, signal = sum(moments(rows, size) for rows in steps)
    assert signal > 0, "the test's examples are too noisy to compare ratios"
    return float(variance / signal)


def logged(folder, tag):
    """{step: value} from a run's JSONL log."""
    lines = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return {line["step"]: line[tag] for line in lines if tag in line}


def hooks_in(model):
    return sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in model.modules())


@contextmanager
def counted_passes():
    """A list that gets an entry for each backward pass of any kind. A hook on a tensor would rule curv's own out."""
    passes, engine = [], torch.autograd.graph.Variable._execution_engine

    def run_backward(*args, **options):
        passes.append(1)
        return engine.run_backward(*args, **options)

    with mock.patch.object(torch.autograd.graph.Variable, "_execution_engine", mock.Mock(run_backward=run_backward)):
        yield passes
