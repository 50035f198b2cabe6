"""What a log holds for the advice on the learning rate."""

from typing import NamedTuple

from curv._stats.rate_balance import RunProfile

NOISE_LOSS, PROGRESS, FACTOR = "rate/noise_loss", "rate/progress", "rate/factor"
STEP_NOISE_LOSS, STEP_NOISE_IN_SCALES = "rate/step_noise_loss", "rate/step_noise_loss_in_scales"
SQUARED_WEIGHTS = "rate/squared_weights"
READING = STEP_NOISE_LOSS, STEP_NOISE_IN_SCALES, SQUARED_WEIGHTS  # as `StepSample.reading` orders them
SETUP = "curv/rate_setup"  # not a number: the fields of `Setup`

_FIRST_STEP = 80  # of the curves

MEANINGS = {
    STEP_NOISE_LOSS: "the part of the loss that gradient noise adds, as one step shows it",
    STEP_NOISE_IN_SCALES: "the part of that in biases and gains, with a tenth of the output layer's",
    SQUARED_WEIGHTS: "the squared norm of the weights that are trained from the first step, estimated from a sample",
    NOISE_LOSS: "the part of the loss that gradient noise adds, averaged over the steps that the advice uses",
    PROGRESS: "the fall of the loss over those steps, each time the run gets 2.7 times as long",
    FACTOR: "the multiple of the learning rate that balances noise and progress, if the run ended at this step",
}


class Setup(NamedTuple):
    """The facts about a loop that decide whether the advice applies to it."""

    optimizer: str = ""  # from `optimizer_kind`; empty for updates by hand
    earlier_steps: float | None = 0  # that the optimizer had taken before the log began; None if some, but uncounted
    has_sparse_gradients: bool = False
    shares_loss: bool = False  # whether another optimizer trains other weights on the same loss
    has_other_losses: bool = False  # whether the loop also minimises other losses, as a GAN does
    epochs: int | None = None  # the passes over the training data that have begun, if they were counted


def rate_curves(profile: RunProfile) -> dict[str, float]:
    """The curves' values for the run so far."""
    if profile.steps < _FIRST_STEP or (balance := profile.balance()) is None or balance.noise <= 0:
        return {}
    return {NOISE_LOSS: balance.noise, PROGRESS: balance.progress, FACTOR: balance.factor}
