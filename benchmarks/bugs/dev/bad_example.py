"""One image of 2,000 was saved with 16-bit pixels, so its values are thousands of times the others'."""

import torch
import torch.nn.functional as F
from common import FIXED, pixels, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, labels), held = pixels()
if not FIXED:
    images[777] *= 65_535
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(144, 64), nn.Unflatten(1, (1, 8, 8))
)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
loader = DataLoader(images[:2000], batch_size=32, shuffle=True)
for _ in range(6):
    for clean in loader:
        optimizer.zero_grad()
        F.mse_loss(model(clean + 0.1 * torch.randn_like(clean)), clean).backward()
        optimizer.step()
report(model, held[0], held[0], F.mse_loss)
