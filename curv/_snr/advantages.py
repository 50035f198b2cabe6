"""Advantage estimators, and the sampling of rollouts."""

import inspect
from collections.abc import Callable
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from curv._errors import InputError, attempt, from_signal_handler

Advantage = Callable[[Tensor, Tensor], Tensor]  # (reward, mean reward) -> advantage, elementwise
Estimator = str | Advantage | Callable[[Tensor], Tensor]  # or mean reward -> D, for the advantage (r − r̄) / D

EPSILON = 1e-6
MAX_ROLLOUTS = 2**32  # beyond it, float64 log-factorials blur the binomial weights by more than 1e-5


def rloo(reward: Tensor, mean_reward: Tensor) -> Tensor:
    return reward - mean_reward


def grpo(reward: Tensor, mean_reward: Tensor) -> Tensor:
    return (reward - mean_reward) / ((mean_reward * (1 - mean_reward)).sqrt() + EPSILON)


def maxrl(reward: Tensor, mean_reward: Tensor) -> Tensor:
    return (reward - mean_reward) / (mean_reward + EPSILON)


ESTIMATORS: dict[str, Advantage] = {
    "rloo": rloo,
    "reinforce_with_baseline": rloo,
    "grpo": grpo,
    "maxrl": maxrl,
    "reinforce_with_p_normalization": maxrl,
}


_USER_FORMS = (
    "an elementwise function of tensors: either mean_reward -> D, for the advantage (reward − mean_reward) / D, "
    "or (reward, mean_reward) -> advantage"
)


def advantage_of(estimator: Estimator) -> Advantage:
    if callable(estimator):
        return _UserAdvantage(estimator)
    if not isinstance(estimator, str) or estimator not in ESTIMATORS:
        raise InputError(f"Unknown estimator {estimator!r}. Use one of {', '.join(ESTIMATORS)}, or {_USER_FORMS}.")
    return ESTIMATORS[estimator]


class _UserAdvantage:
    """A user's function, in either form. It sees many groups at once, so it must not reduce over its arguments."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._name = function, getattr(function, "__name__", repr(function))
        parameters: list[inspect.Parameter] = []
        with attempt():  # torch's own functions have no signature
            parameters += inspect.signature(function).parameters.values()
        self._is_denominator = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 1
        groups = torch.tensor([[1, 0, 0], [0.25, 0.5, 0.875]], dtype=torch.float64, device="cpu")
        alone = torch.stack([self(*group[:, None].expand(2, 2))[0] for group in groups.T])
        if not torch.allclose(self(*groups), alone):
            raise InputError(f"The estimator {self._name} reduces over its arguments. It must be {_USER_FORMS}.")

    def __call__(self, reward: Tensor, mean_reward: Tensor) -> Tensor:
        try:
            arguments = [mean_reward] if self._is_denominator else [reward, mean_reward]
            value = self._function(*map(Tensor.clone, arguments))
            value = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
            value = (reward - mean_reward) / value if self._is_denominator else value
            value = value.expand_as(reward + mean_reward)
        except (TypeError, ValueError, RuntimeError) as error:
            if from_signal_handler(error):
                raise
            raise InputError(f"The estimator {self._name} must be {_USER_FORMS}. It failed with: {error}") from error
        value = value.where(mean_reward != 1 - reward, 0)  # there is no such draw
        if not value.isfinite().all():
            undefined = mean_reward.expand_as(value)[~value.isfinite()][0]
            raise InputError(
                f"The estimator {self._name} is not finite at a mean reward of {undefined:g}. "
                "It must be elementwise, and its denominator may need a small number added."
            )
        return value


def checked_rollouts(rollouts: object) -> int:
    if isinstance(rollouts, bool) or not isinstance(rollouts, Integral) or not 0 < int(rollouts) <= MAX_ROLLOUTS:
        raise InputError(f"The number of rollouts must be an integer from 1 to 2**32, not {rollouts!r}.")
    return int(rollouts)


def checked_targets(logits: object, targets: object) -> Tensor:
    """The targets as int64 on the logits' device, once both are known to describe a classifier."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2 or not len(logits):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"A policy needs logits of shape (examples, classes), with at least 2 classes, not {found}. "
            "For any other model, pass its gradients to gradient_snr."
        )
    if not isinstance(targets, Tensor) or targets.shape != logits.shape[:1] or targets.is_floating_point():
        raise InputError("The targets must be a 1-D tensor of integers, one class per example.")
    low, high = map(int, targets.aminmax())
    if low < 0 or high >= logits.shape[1]:
        raise InputError(f"The targets run from {low} to {high}, but there are {logits.shape[1]} classes.")
    if not logits.detach().amax(1).isfinite().all():
        raise InputError("The logits are not finite. Check the inputs and the weights for NaN and infinity.")
    return targets.to(logits.device, torch.int64)


def advantages(advantage: Advantage, mean_reward: Tensor) -> tuple[Tensor, Tensor]:
    """The advantage of a right draw and of a wrong one."""
    right, wrong = advantage(mean_reward.new_tensor([1.0, 0.0]).view(2, *[1] * mean_reward.ndim), mean_reward)
    return right, wrong


def drawn_weights(
    logits: Tensor, targets: Tensor, rollouts: int, advantage: Advantage, generator: np.random.Generator
) -> Tensor:
    """Draw each example's rollouts as counts; return each label's share times its advantage, (examples, classes)."""
    probabilities = logits.detach().cpu().double().softmax(1).numpy()
    shares = torch.from_numpy(generator.multinomial(rollouts, probabilities) / rollouts)
    labels = targets.cpu()[:, None]
    right, wrong = advantages(advantage, shares.gather(1, labels))
    return shares * wrong.expand_as(shares).scatter(1, labels, right)
