"""A validation helper leaves the model in eval mode, so BatchNorm and dropout are off from step 20 on."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
model = nn.Sequential(
    nn.Conv2d(1, 12, 3),
    nn.BatchNorm2d(12),
    nn.ReLU(),
    nn.Conv2d(12, 16, 3),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(256, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)


@torch.no_grad()
def accuracy():
    model.eval()
    right = model(held.images[:200]).argmax(1) == held.labels[:200]
    if FIXED:
        model.train()
    return right.float().mean().item()


for step in range(1, 301):
    rows = torch.randint(len(images), (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()
    if step % 20 == 0:
        print(step, accuracy())
report(model, *held)
