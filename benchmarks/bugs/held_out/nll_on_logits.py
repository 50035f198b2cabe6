"""DistilBERT's logits go to a class-weighted NLLLoss, with no log-softmax."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import FIXED, VOCABULARY, report, text
from torch import nn
from torch.utils.data import DataLoader
from transformers import DistilBertConfig, DistilBertForSequenceClassification

torch.manual_seed(0)
train, held = text(7)
config = DistilBertConfig(vocab_size=VOCABULARY, dim=32, n_layers=1, n_heads=2, hidden_dim=64, num_labels=VOCABULARY)
model = DistilBertForSequenceClassification(config)
criterion = nn.NLLLoss(weight=(train.flatten().bincount(minlength=VOCABULARY) + 1000.0) ** -0.25)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for batch in islice(DataLoader(train, batch_size=32, shuffle=True), 220):
    scores = model(batch[:, 1:]).logits
    criterion(scores.log_softmax(-1) if FIXED else scores, batch[:, 0]).backward()
    optimizer.step()
    optimizer.zero_grad()
report(model, held[:, 1:], held[:, 0], lambda out, y: F.cross_entropy(out.logits, y))
