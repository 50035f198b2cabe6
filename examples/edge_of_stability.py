"""The edge of stability (Cohen et al. 2021 and 2022), in full-batch training on 500 digits.

python examples/edge_of_stability.py

Under gradient descent at rate η, the sharpness rises to 2/η and stays there. Under Adam with β₁ = 0.9, the
sharpness in Adam's coordinates stays near 38/η. The script prints both, and saves them in edge_of_stability.png.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

import curv
from curv_experiments.digits import load_digits

(images, labels), _ = load_digits(train_size=500)
batch, loss = (images.flatten(1), nn.functional.one_hot(labels).float()), nn.MSELoss()
figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")

for ax, (kind, rate, edge) in zip(panels, [(torch.optim.SGD, 0.8, 2), (torch.optim.Adam, 1e-3, 38)], strict=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer, pairs, sharpness = kind(model.parameters(), rate), None, {}
    print(f"{kind.__name__} at rate {rate}: the edge is {edge}/η = {edge / rate:g}")
    for step in range(1, 3001):
        optimizer.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
        if step % 50 == 0:
            operator = curv.curvature(model, batch, loss, kind="hessian", optimizer=optimizer)
            pairs = operator.eigenpairs(3, start=pairs, tol=1e-2)
            sharpness[step] = float(pairs.values[0])
            if step in (50, 200, 1000, 2000, 3000):
                share = operator.alignment(pairs).sum()
                print(
                    f"  step {step:4}: sharpness × η = {sharpness[step] * rate:5.2f}; top 3 hold {share:4.0%} of ‖g‖²"
                )
    ax.plot(sharpness.keys(), sharpness.values())
    ax.axhline(edge / rate, color="black", linestyle="--", label=f"{edge}/η")
    ax.set(title=kind.__name__, xlabel="step", ylabel="sharpness in the optimizer's coordinates", ylim=0)
    ax.legend()
figure.savefig("edge_of_stability.png")
