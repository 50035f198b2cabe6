"""Q-values gathered to shape (B, 1) meet rewards of shape (B,), so every value is fitted to the mean reward."""

import torch
import torch.nn.functional as F
from common import FIXED, classes, report
from torch import nn

torch.manual_seed(0)
(states, best), (held, held_best) = classes(count=4)
q_network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(q_network.parameters(), lr=3e-3, amsgrad=True)


def learn(states, actions, rewards):
    values = q_network(states).gather(1, actions.unsqueeze(1))
    error = rewards - (values.squeeze(1) if FIXED else values)
    optimizer.zero_grad()
    (0.5 * error.pow(2)).mean().backward()
    nn.utils.clip_grad_value_(q_network.parameters(), 1.0)
    optimizer.step()


for _ in range(400):
    rows, actions = torch.randint(len(states), (64,)), torch.randint(4, (64,))
    learn(states[rows], actions, (actions == best[rows]).float())
report(q_network, held, F.one_hot(held_best).float(), F.mse_loss)
