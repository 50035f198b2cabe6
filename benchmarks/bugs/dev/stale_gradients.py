"""Only the encoder's gradients are cleared, so the decoder's pile up from step to step."""

from itertools import chain

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
(images, _), (held, _) = digits()
encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ELU(), nn.Linear(48, 12))
decoder = nn.Sequential(nn.Linear(12, 48), nn.ELU(), nn.Linear(48, 64), nn.Unflatten(1, (1, 8, 8)))
optimizer = torch.optim.RMSprop(chain(encoder.parameters(), decoder.parameters()), lr=2e-3)
for _ in range(5):
    for batch in DataLoader(images, batch_size=50, shuffle=True):
        encoder.zero_grad()
        if FIXED:
            decoder.zero_grad()
        F.mse_loss(decoder(encoder(batch)), batch).backward()
        optimizer.step()
report(nn.Sequential(encoder, decoder), held, held, F.mse_loss)
