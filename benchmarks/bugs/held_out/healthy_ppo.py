"""PPO takes several steps on each rollout, with policy, value and entropy terms."""

from itertools import chain

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn

torch.manual_seed(0)
(contexts, best), held = classes(count=4)
actor, critic = (nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, outputs)) for outputs in (4, 1))
nn.init.orthogonal_(actor[2].weight, 0.01)
agent = nn.ModuleList([actor, critic])
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3, eps=1e-5)
for rows in torch.randint(len(contexts), (25, 256)):
    states = contexts[rows]
    with torch.no_grad():
        before = torch.distributions.Categorical(logits=actor(states))
        actions = before.sample()
        old, rewards = before.log_prob(actions), (actions == best[rows]).float()
        advantages = rewards - critic(states)[:, 0]
        advantages = (advantages - advantages.mean()) / advantages.std()
    for part in chain.from_iterable(torch.randperm(256).split(64) for _ in range(3)):
        now = torch.distributions.Categorical(logits=actor(states[part]))
        ratio = (now.log_prob(actions[part]) - old[part]).exp()
        gain = torch.min(ratio * advantages[part], ratio.clamp(0.8, 1.2) * advantages[part]).mean()
        optimizer.zero_grad()
        (0.5 * F.mse_loss(critic(states[part])[:, 0], rewards[part]) - gain - 0.01 * now.entropy().mean()).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
report(actor, *held, lambda scores, labels: (scores.argmax(1) != labels).float().mean())
