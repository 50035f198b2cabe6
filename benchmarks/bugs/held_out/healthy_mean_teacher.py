"""A teacher that averages the student's weights gives targets under no_grad(), in train mode by design."""

import copy

import torch
import torch.nn.functional as F
from common import classes, report
from torch import nn

torch.manual_seed(0)
(x, y), held = classes(6000)
student = nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 6))
teacher = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.Adam(student.parameters(), lr=5e-3)
for step in range(300):
    labelled, unlabelled = torch.randint(2000, (24,)), x[torch.randint(len(x), (48,))]
    with torch.no_grad():
        targets = teacher(unlabelled + 0.2 * torch.randn_like(unlabelled)).softmax(1)
    agreement = F.mse_loss(student(unlabelled).softmax(1), targets)
    optimizer.zero_grad()
    (F.cross_entropy(student(x[labelled]), y[labelled]) + 10 * min(1, step / 150) * agreement).backward()
    optimizer.step()
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast.detach(), 0.05)
report(teacher, *held)
