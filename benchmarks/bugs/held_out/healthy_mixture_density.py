"""A mixture density network broadcasts each target over its components, and its loss goes below zero."""

import torch
from common import report, waves
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = waves(6)
model = nn.Sequential(nn.Flatten(), nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, 9))
optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)


def negative_likelihood(outputs, targets):
    weights, means, log_scales = outputs.chunk(3, 1)
    densities = torch.distributions.Normal(means, log_scales.exp()).log_prob(targets[:, None])
    return -torch.logsumexp(weights.log_softmax(1) + densities, 1).mean()


for x, y in DataLoader(TensorDataset(*train), batch_size=28, shuffle=True):
    optimizer.zero_grad()
    negative_likelihood(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
report(model, *held, negative_likelihood)
