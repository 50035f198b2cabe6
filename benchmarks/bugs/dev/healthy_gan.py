"""A GAN's losses rise and fall, and the generator's pass leaves gradients in the critic that are then cleared."""

import torch
import torch.nn.functional as F
from common import pixels, report
from torch import nn

torch.manual_seed(0)
(images, _), (held, _) = pixels()
generator = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())
critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1), nn.Sigmoid())
for_generator, for_critic = (torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.999)) for net in (generator, critic))
real, fake, criterion = torch.ones(48, 1), torch.zeros(48, 1), nn.BCELoss()
for _ in range(350):
    made = generator(torch.randn(48, 16))
    critic.zero_grad()
    criterion(critic(images[torch.randint(len(images), (48,))].flatten(1)), real).backward()
    criterion(critic(made.detach()), fake).backward()
    for_critic.step()
    generator.zero_grad()
    criterion(critic(made), real).backward()
    for_generator.step()
report(generator, torch.randn(1000, 16), held.flatten(1), lambda made, real: F.l1_loss(made.mean(0), real.mean(0)))
