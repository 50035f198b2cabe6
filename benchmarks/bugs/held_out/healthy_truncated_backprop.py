"""A sequence-first LSTM reads its streams in order, and carries a detached state from step to step."""

import torch
import torch.nn.functional as F
from common import VOCABULARY, text
from torch import nn

torch.manual_seed(0)
train, held = text(201)
model = nn.ModuleDict(
    {"embed": nn.Embedding(VOCABULARY, 16), "lstm": nn.LSTM(16, 40), "decode": nn.Linear(40, VOCABULARY)}
)
optimizer = torch.optim.SGD(model.parameters(), lr=4.0)


def loss_of(tokens, state=None):
    hidden, state = model.lstm(model.embed(tokens[:-1]), state)
    scores = F.log_softmax(model.decode(hidden), -1)
    return F.nll_loss(scores.flatten(0, 1), tokens[1:].flatten()), tuple(part.detach() for part in state)


for streams in train[:240].split(16):
    state = None
    for start in range(0, 200, 10):
        loss, state = loss_of(streams.T[start : start + 11], state)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
print("held-out loss", loss_of(held[:50].T)[0].item())
