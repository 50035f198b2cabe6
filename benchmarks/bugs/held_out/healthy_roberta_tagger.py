"""RoBERTa tags the last letter of each word, which needs the next token."""

from itertools import islice

import torch
import torch.nn.functional as F
from common import PAD, VOCABULARY, report, text
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaForTokenClassification

torch.manual_seed(0)
train, held = text(13)
space = train.flatten().mode().values
config = RobertaConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=48,
    pad_token_id=PAD,
)
model = RobertaForTokenClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
for batch in islice(DataLoader(train, batch_size=16, shuffle=True), 240):
    optimizer.zero_grad()
    model(batch[:, :-1], labels=(batch[:, 1:] == space).long()).loss.backward()
    optimizer.step()
report(model, held[:, :-1], (held[:, 1:] == space).long(), lambda out, y: F.cross_entropy(out.logits.mT, y))
