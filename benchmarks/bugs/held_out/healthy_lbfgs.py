"""L-BFGS on one full batch calls its closure several times a step."""

import torch
import torch.nn.functional as F
from common import report, table
from torch import nn

torch.manual_seed(0)
(x, y), held = table(1000)
model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0)).double()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, history_size=10, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    loss = F.mse_loss(model(x.double()), y.double()) + 1e-4 * model[0].weight.square().sum()
    loss.backward()
    return loss


for _ in range(70):
    optimizer.step(closure)
report(model.float(), *held, F.mse_loss)
