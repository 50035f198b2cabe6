"""Finds wrong labels: flips 3% of 4,000 digits' labels, trains, and ranks the examples by their scores.

python examples/bad_labels.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv_experiments.digits import load_digits

torch.manual_seed(0)
(images, labels), _ = load_digits(width=14)
flipped = torch.randperm(len(labels))[:120]
labels[flipped] = (labels[flipped] + torch.randint(1, 10, flipped.shape)) % 10
loader = DataLoader(TensorDataset(images, labels), batch_size=128, shuffle=True)

model = nn.Sequential(nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
loss, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 3e-3)
checkpoints = []
for _ in range(8):
    for x, y in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    checkpoints.append(curv.example_scores(model, loader, loss))  # in the dataset's order, although it shuffles

scores = sum(checkpoints)
print(scores, end="\n\n")
for name, values in scores.items():
    found = torch.isin(values.topk(len(flipped)).indices, flipped).sum()
    print(f"The {len(flipped)} highest by {name} hold {found} of the {len(flipped)} flipped labels.")
