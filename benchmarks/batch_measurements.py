"""The critical batch size as training shows it, over a whole run and over one step. Nothing here predicts."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.utils import parameters_to_vector

from curv_experiments.digits import Split

MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 60), nn.Tanh(), nn.Linear(60, 10)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    ),
}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
RATES = {"sgd": [2 ** (k / 2) for k in range(-10, 4)], "adam": [2 ** (k / 2) for k in range(-18, -5)]}


class Arrival(NamedTuple):
    """The fewest steps in which any learning rate reached a target loss, and that rate."""

    steps: int
    rate: float


def batches(data: Split, size: int, seed: int) -> Iterator[Split]:
    """Draws with replacement, so that a batch's noise is Σ / size at any size."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        index = torch.randint(len(data.labels), (size,), generator=generator)
        yield Split(data.images[index], data.labels[index])


def losses(model: nn.Module, points: Tensor, data: Split) -> Tensor:
    """Per-example losses, (k, n), at each of k flat parameter vectors."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    parts = points.split([shape.numel() for shape in shapes.values()], 1)
    stacked = {name: part.unflatten(1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    logits = vmap(lambda parameters: functional_call(model, parameters, data.images))(stacked)
    # With the classes before the examples, softmax is several times faster.
    return F.cross_entropy(logits.mT, data.labels.expand(len(points), -1), reduction="none")


def gradients(model: nn.Module, points: Tensor, data: Split) -> Tensor:
    points = points.detach().requires_grad_()
    return torch.autograd.grad(losses(model, points, data).mean(1).sum(), points)[0]


def race(
    model: nn.Module,
    optimizer_name: str,
    data: Split,
    *,
    batch_size: int,
    targets: Sequence[float],
    seed: int,
    max_steps: int,
) -> list[Arrival]:
    """Train at every learning rate at once, on the same batches, until each falling target has a winner.

    The list is shorter than `targets` if `max_steps` were not enough.
    """
    rates = torch.tensor(RATES[optimizer_name])[:, None]
    start = parameters_to_vector(model.parameters()).detach()
    # Both optimizers' updates are linear in the rate, so one optimizer at rate 1 serves all runs.
    travel = torch.zeros(len(rates), len(start))
    optimizer = OPTIMIZERS[optimizer_name]([travel], lr=1.0)
    points, due = start + travel, 1.0
    arrivals: list[Arrival] = []
    for step, batch in zip(count(1), batches(data, batch_size, seed)):
        travel.grad = gradients(model, points, batch)
        optimizer.step()
        points = torch.addcmul(start, rates, travel)
        if step >= due:
            due = 1.03 * step
            loss, winner = _lowest_loss(model, points, data, targets[len(arrivals)])
            arrivals += [Arrival(step, RATES[optimizer_name][winner]) for t in targets[len(arrivals) :] if loss <= t]
        if len(arrivals) == len(targets) or step == max_steps:
            break
    return arrivals


def _lowest_loss(model: nn.Module, points: Tensor, data: Split, target: float) -> tuple[float, int]:
    """The best loss on all the data, among the points that a sample does not put clearly above `target`."""
    close = torch.arange(len(points))
    for size in (128, 1024, len(data.labels)):
        sample = losses(model, points[close], Split(data.images[:size], data.labels[:size]))
        deviation, mean = torch.std_mean(sample, 1)
        keep = mean - 3 * deviation / math.sqrt(sample.shape[1]) <= target
        close, mean = close[keep], mean[keep]
        if not len(close):
            return math.inf, 0
    return float(mean.min()), int(close[mean.argmin()])


def one_step_gains(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Split,
    sizes: Sequence[int],
    *,
    draws: int,
    seed: int,
) -> list[float]:
    """For each batch size, the mean fall of the true loss in one step at its best rate, over the full batch's.

    With Adam, the step is the gradient over the current √v̂ + ε, without momentum.
    """
    point = parameters_to_vector(model.parameters()).detach()[None]
    scale = torch.ones_like(point)
    if isinstance(optimizer, torch.optim.Adam):
        states = [optimizer.state[parameter] for parameter in model.parameters()]
        moment = parameters_to_vector([state["exp_avg_sq"] for state in states])
        moment /= 1 - optimizer.defaults["betas"][1] ** states[0]["step"]
        scale /= moment.sqrt() + optimizer.defaults["eps"]
    loss, gradient = losses(model, point, data).double().mean(), gradients(model, point, data)
    slope = float((gradient.square() * scale).sum())

    def best_gain(directions: Tensor, rate: float, rounds: int) -> tuple[float, float]:
        # The draws' own mean slope differs from the known one by chance alone: correcting for it removes
        # most of their noise and adds no bias.
        luck = float((directions @ gradient.T).mean()) - slope
        gains = []
        for _ in range(rounds):
            after = torch.cat([losses(model, point - rate * part, data) for part in directions.split(4)])
            gains.append(float(loss - after.double().mean()) - rate * luck)
            rate /= max(2 * (1 - gains[-1] / (rate * slope)), 0.25)  # the top of the parabola through it
        return max(gains), rate

    full, rate = best_gain(gradient * scale, optimizer.defaults["lr"], 8)
    shares = {}
    for size in sorted(sizes, reverse=True):
        stream = batches(data, size, seed + size)
        directions = torch.cat([gradients(model, point, next(stream)) for _ in range(draws)]) * scale
        gain, rate = best_gain(directions, rate, 2)
        shares[size] = gain / full
    return [shares[size] for size in sizes]


def fit(sizes: Sequence[int], costs: Sequence[float], floor: float | None = None) -> tuple[float, float]:
    """(floor, critical) of `cost = floor · (1 + critical / size)`, by least squares on the logarithms.

    Both are NaN where the costs do not bend within a factor of 100 of the sizes tried.
    """
    if len(sizes) < 2 or not all(cost > 0 for cost in costs):
        return math.nan, math.nan
    candidates = torch.logspace(math.log10(min(sizes)) - 2, math.log10(max(sizes)) + 2, 8000).double()
    floors = torch.tensor(costs).log() - torch.log1p(candidates[:, None] / torch.tensor(sizes))
    centre = floors.mean(1) if floor is None else torch.full_like(candidates, math.log(floor))
    best = int((floors - centre[:, None]).square().sum(1).argmin())
    if best in (0, len(candidates) - 1):
        return math.nan, math.nan
    return math.exp(centre[best]), float(candidates[best])
