"""WGAN with a gradient penalty: three critic steps to each generator step, and losses of either sign."""

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn

torch.manual_seed(0)
(data, _), (held, _) = classes(columns=4, count=2)
generator = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 4))
critic = nn.Sequential(nn.Linear(4, 48), nn.LeakyReLU(0.2), nn.Linear(48, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
for_generator, for_critic = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.9)) for net in (generator, critic))
for step in range(450):
    real, made = data[torch.randint(len(data), (48,))], generator(torch.randn(48, 6)).detach()
    between = torch.lerp(real, made, torch.rand(48, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    for_critic.zero_grad()
    (critic(made).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
    for_critic.step()
    if step % 3 == 2:
        for_generator.zero_grad()
        (-critic(generator(torch.randn(48, 6))).mean()).backward()
        for_generator.step()
report(generator, torch.randn(1000, 6), held, lambda made, real: F.l1_loss(made.sort(0)[0], real.sort(0)[0]))
