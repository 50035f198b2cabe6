"""forward() returns probabilities, and the smoothed cross-entropy takes their softmax again."""

import torch
import torch.nn.functional as F
from common import FIXED, digits, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train, held = digits()


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(8, 40, batch_first=True), nn.Linear(40, 10)

    def forward(self, images):
        _, (state, _) = self.lstm(images.squeeze(1))
        scores = self.fc(state)
        return (scores if FIXED else F.softmax(scores, dim=-1)).squeeze(0)


model, criterion = RowReader(), nn.CrossEntropyLoss(label_smoothing=0.05)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(3):
    for images, labels in DataLoader(TensorDataset(*train), batch_size=40, shuffle=True):
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
report(model, *held, lambda scores, labels: (scores.argmax(1) != labels).float().mean())
