"""A student learns from a trained teacher in eval mode, whose softmax is the target of a KL term."""

import torch
import torch.nn.functional as F
from common import digits, report
from torch import nn

torch.manual_seed(0)
(images, labels), held = digits()
teacher = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
student = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))


def fit(model, loss_of, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)
    for rows in torch.randint(len(images), (steps, 48)):
        optimizer.zero_grad()
        loss_of(images[rows], labels[rows]).backward()
        optimizer.step()


def distil(x, y):
    with torch.no_grad():
        soft = F.softmax(teacher(x) / 3, 1)
    scores = student(x)
    return 0.9 * 9 * F.kl_div(F.log_softmax(scores / 3, 1), soft, reduction="batchmean") + 0.1 * F.cross_entropy(
        scores, y
    )


fit(teacher, lambda x, y: F.cross_entropy(teacher(x), y), 120)
teacher.eval()
fit(student, distil, 300)
report(student, *held)
