"""Computes a policy's gradient SNR in closed form, or from sampled gradients."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from curv._capture import Capture, TappedPass, root_of
from curv._errors import CurvError
from curv._snr.advantages import Advantage, drawn_weights
from curv._snr.binomial import rollout_moments
from curv._snr.samples import jackknifed_snr, ratio
from curv._snr.weighted_sums import WeightedSums
from curv._state.random_state import RandomState
from curv._stats.estimate import mean_estimate
from curv._torch import float64_device
from curv._workload import Batch
from curv._workload.loss import OutputLoss

Point = dict[str, float]

MAX_EXACT_CLASSES = 32
DEFAULT_PROBES = 4

_progress = partial(tqdm, delay=2, leave=False, disable=None)


def exact_points(
    capture: Capture,
    parts: Sequence[Batch],
    rollouts: Sequence[int],
    estimators: Sequence[Advantage],
    probes: int | None,
    seed: int,
) -> list[Point]:
    """One point for each of `product(rollouts, estimators)`, all from one pass over the mini-batches."""
    examples, count = sum(part.size for part in parts), len(rollouts) * len(estimators)
    means = WeightedSums(examples, count, capture.device)
    reward_noise = label_noise = torch.zeros((), dtype=torch.float64, device="cpu")
    first = 0
    for part in _progress(parts, "mini-batches"):
        tapped = capture.run(part)
        labels = _Labels(tapped.outputs[0], part.targets)
        each = [rollout_moments(labels.log_odds, n, estimators) for n in rollouts]
        mean, variance, per_trace = map(torch.cat, zip(*each, strict=True))
        means.next_examples(mean.T / examples)
        norms = _total(tapped.rows(labels.cotangent(-labels.wrong.softmax(1), 1), means.add))
        traces = _traces(tapped, labels, probes, seed, first)
        reward_noise = reward_noise + variance @ norms / examples**2
        label_noise = label_noise + per_trace @ traces.T / examples**2
        first += part.size
        del tapped  # before the next graph is built
    return list(map(_point, means.sq_norms.tolist(), reward_noise.tolist(), label_noise.tolist()))


class _Labels:
    """A mini-batch's logits in float64: those of the wrong labels, and the log-odds of the right one."""

    def __init__(self, logits: Tensor, targets: Tensor) -> None:
        self._logits = logits.detach().cpu().double().clamp(min=-1e300)  # all wrong labels may be masked
        self._device, self._dtype = logits.device, logits.dtype
        right = targets.cpu().long()[:, None]
        others = torch.arange(logits.shape[1] - 1, device="cpu")
        self._columns = others + (others >= right)
        self.wrong = self._logits.gather(1, self._columns)
        self.log_odds = self._logits.gather(1, right)[:, 0] - self.wrong.logsumexp(1)

    def cotangent(self, wrong: Tensor, right: float = 0) -> list[Tensor]:
        """(examples, classes), with `right` at the target and `wrong`, (examples, classes − 1), elsewhere."""
        values = torch.full_like(self._logits, right).scatter_(1, self._columns, wrong)
        return [values.to(self._dtype).to(self._device)]


def _total(sq_norms: dict[str, Tensor]) -> Tensor:
    """The sum over the parameters, (examples,), in float64."""
    return torch.stack(list(sq_norms.values())).cpu().double().sum(0)


def _traces(tapped: TappedPass, labels: _Labels, probes: int | None, seed: int, first: int) -> Tensor:
    """tr(Jᵀ(diag q − qqᵀ)J) for each example: one exact row of them, or a row of estimates for each capture."""
    classes = labels.wrong.shape[1] + 1
    if classes == 2:
        return torch.zeros(1, tapped.size, dtype=torch.float64, device="cpu")
    # diag q − qqᵀ is the Hessian of cross-entropy on the wrong logits, whatever its targets.
    wrong = labels.wrong.clone().requires_grad_()
    objective = OutputLoss(F.cross_entropy, wrong.dtype).objective(wrong, Batch.parse((wrong, wrong.argmax(1))))
    root = root_of(objective, {})
    probes = probes or (DEFAULT_PROBES if classes > MAX_EXACT_CLASSES else classes)
    rows = root.exact() if probes >= classes else root.sampled(probes, seed, first)
    norms = torch.stack([_total(tapped.sq_norms(labels.cotangent(row))) for (row,) in rows])
    return norms.sum(0, keepdim=True) if probes >= classes else norms * probes


def _point(mean: float, reward_noise: float, label_noises: list[float]) -> Point:
    noise = mean_estimate(label_noises, offset=reward_noise)
    point = {"snr": ratio(mean, noise.value), "mean": mean, "var": noise.value}
    if len(label_noises) > 1:
        point |= {"low": ratio(mean, noise.high), "high": ratio(mean, max(noise.low, reward_noise))}
    return point


class _BatchGradient:
    """The whole batch's gradient for any cotangent of its logits, always with the same dropout masks."""

    def __init__(self, capture: Capture, parts: Sequence[Batch]) -> None:
        self._capture, self._parts, self._random_state = capture, parts, RandomState(capture.device)
        self._kept = capture.workload.evaluate(parts[0]).outputs[0] if len(parts) == 1 else None
        self.logits = torch.cat(list(map(Tensor.detach, self._outputs()))).cpu().double()

    def _outputs(self) -> Iterator[Tensor]:
        self._random_state.restore()
        for part in self._parts:
            yield self._capture.workload.evaluate(part).outputs[0] if self._kept is None else self._kept

    def __call__(self, cotangent: Tensor) -> Tensor:
        scale = float(cotangent.abs().max()) or 1  # a small cotangent would underflow in half precision
        pieces = (cotangent / scale).split([part.size for part in self._parts])
        parameters = list(self._capture.parameters.values())
        sizes = [parameter.numel() for parameter in parameters]
        total = torch.zeros(sum(sizes), dtype=torch.float64, device=float64_device(self._capture.device))
        for logits, piece in zip(self._outputs(), pieces, strict=True):
            keep = self._kept is not None
            gradients = torch.autograd.grad(
                logits, parameters, piece.to(logits.dtype).to(logits.device), keep, materialize_grads=True
            )
            for flat, gradient in zip(total.split(sizes), gradients, strict=True):
                flat += gradient.to_dense().flatten().to(flat.device)
        return total.mul_(scale)


def sampled_points(
    capture: Capture,
    parts: Sequence[Batch],
    rollouts: Sequence[int],
    estimators: Sequence[Advantage],
    samples: int,
    seed: int,
) -> list[Point]:
    """The same points, each from `samples` draws of all rollouts."""
    backward = _BatchGradient(capture, parts)
    logits, targets = backward.logits, torch.cat([part.targets for part in parts]).long()
    probabilities = logits.softmax(1)

    def cotangents(n: int, advantage: Advantage) -> Iterator[Tensor]:
        generator = np.random.default_rng([seed % 2**64, n])
        for _ in range(samples):
            weights = drawn_weights(logits, targets, n, advantage, generator)
            yield (probabilities * weights.sum(1, keepdim=True) - weights) / len(logits)

    points = []
    for n, advantage in product(rollouts, estimators):
        # The gradient is linear in the cotangent, so the samples' mean can be had first, and each deviation
        # from it directly: nothing cancels at large N, and no sample is stored.
        centre = sum(cotangents(n, advantage), torch.zeros_like(logits)) / samples
        mean = backward(centre)
        deviations = (backward(c - centre) for c in _progress(cotangents(n, advantage), f"N = {n}", samples))
        sq_norms, products = torch.stack([torch.stack([d @ d, d @ mean]) for d in deviations]).cpu().T
        signal, noise, snr = jackknifed_snr(float(mean @ mean), sq_norms, products)
        if not math.isfinite(signal):
            raise CurvError("A gradient is not finite, though the logits are. Try the model in float32.")
        points.append({"snr": snr.value, "mean": signal, "var": noise, "low": snr.low, "high": snr.high})
    return points
