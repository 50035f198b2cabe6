"""A segmentation network ends in a sigmoid, and the loss with logits applies another."""

import torch
import torch.nn.functional as F
from common import FIXED, pixels, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = pixels(10)
layers = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1)]
model = nn.Sequential(*layers, nn.Identity() if FIXED else nn.Sigmoid())
optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3, momentum=0.5)


def dice_and_bce(scores, masks):
    chances = scores.sigmoid()
    dice = (2 * (chances * masks).sum() + 1) / (chances.sum() + masks.sum() + 1)
    return F.binary_cross_entropy_with_logits(scores, masks) + 1 - dice


for clean in DataLoader(images, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    dice_and_bce(model(clean + 0.15 * torch.randn_like(clean)), (clean > 0.3).float()).backward()
    optimizer.step()
report(nn.Sequential(*layers), held + 0.15 * torch.randn_like(held), (held > 0.3).float(), dice_and_bce)
