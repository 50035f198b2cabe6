"""REINFORCE on a contextual bandit: the loss has either sign and does not fall."""

import torch
from common import classes, report
from torch import nn

torch.manual_seed(0)
(contexts, best), held = classes()
policy = nn.Sequential(nn.Linear(20, 48), nn.Tanh(), nn.Linear(48, 6), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3)
for _ in range(350):
    rows = torch.randint(len(contexts), (64,))
    choices = torch.distributions.Categorical(policy(contexts[rows]))
    actions = choices.sample()
    reward = (actions == best[rows]).float()
    loss = -(choices.log_prob(actions) * (reward - reward.mean())).mean() - 0.01 * choices.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report(policy, *held, lambda chances, labels: (chances.argmax(1) != labels).float().mean())
