"""The advice on the learning rate, on made-up logs whose noise and progress are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curv._checks import Finding, NotChecked, rate_too_high, rate_too_low
from curv._checks.rate_advice import advise
from curv._logs.history import History, Series
from curv._logs.loop_records import EPOCHS
from curv._logs.rate_tags import SETUP, SQUARED_WEIGHTS, STEP_NOISE_IN_SCALES, STEP_NOISE_LOSS, Setup
from curv._logs.tags import ALTERNATES
from curv._stats.rate_balance import RunProfile, is_read

STEPS = np.arange(2000)
CONSTANT = np.full(len(STEPS), 0.01)


def falling(progress=0.1, rates=CONSTANT):
    """A loss that falls by `progress` each time that the sum of the rates grows by a factor of e."""
    time = np.cumsum(rates) - rates / 2
    return 2 - progress * np.log(time / time[-1])


def log(noise, losses=None, rates=CONSTANT, scatter=0.05, details=(), in_scales=0.066, growth=1, **setup):
    losses = falling() if losses is None else losses
    steps = np.arange(len(losses))
    read = np.array([*filter(is_read, range(len(losses)))], dtype=int)
    noises = noise * rates[read] / rates.max()
    history = History(
        {
            "train/loss": Series(steps, losses + scatter * np.random.default_rng(0).standard_normal(len(losses))),
            "train/learning_rate": Series(steps, rates[steps]),
            STEP_NOISE_LOSS: Series(read, noises),
            STEP_NOISE_IN_SCALES: Series(read, in_scales * noises),
            SQUARED_WEIGHTS: Series(read, 5.0 * growth ** (read / len(losses))),
        }
    )
    history.details = {SETUP: Setup(**{"optimizer": "Adam"} | setup)._asdict(), **dict(details)}
    return history


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(0.01, 1), st.floats(0.001, 1), st.floats(0, 1), st.integers(0, 300), st.integers(1, 1999))
def test_progress_is_measured_apart_from_the_schedule(progress, noise, decay, warm_up, cut):
    rates = np.minimum((STEPS + 1) / (warm_up + 1), 1 - decay * STEPS / len(STEPS))
    losses, profile = falling(progress, rates) + noise * rates, RunProfile()
    for part in slice(cut), slice(cut, None):
        profile.add_steps(STEPS[part], losses[part], rates[part])
    for step in filter(is_read, range(len(STEPS))):
        profile.add_noise(step, noise * rates[step])
    balance = RunProfile.from_list(profile.to_list()).balance()
    assert balance.first >= 0.7 * warm_up
    assert balance.noise == pytest.approx(noise * rates[balance.first : balance.last + 1].mean(), rel=0.03)
    assert balance.progress == pytest.approx(progress, abs=0.02 * (progress + noise))


def test_the_error_of_the_progress_is_its_scatter():
    found = []
    for losses in falling() + 0.3 * np.random.default_rng(0).standard_normal((200, len(STEPS))):
        profile = RunProfile()
        profile.add_steps(STEPS, losses, CONSTANT)
        profile.add_noise(1500, 0.1)
        found.append(profile.balance())
    assert np.std([each.progress for each in found]) == pytest.approx(found[0].progress_error, rel=0.15)


@pytest.mark.parametrize(
    "noise, factor, words",
    [
        (0.001, 16, "Try 16 times your learning rate, and run again"),
        (0.021, 4, "Try 4 times your learning rate (2 to 8)."),
        (0.14, 1, "Your learning rate is about right."),
        (0.4, 0.5, "Try 0.5 times"),
        (0.98, 0.25, "Try 0.25 times"),
    ],
)
def test_more_noise_asks_for_a_lower_rate(noise, factor, words):
    advice = advise(log(noise))
    assert advice.factor == factor and str(advice).startswith(words)
    assert (advice.low or 0) < factor < (advice.high or np.inf)
    assert advice.noise_loss == pytest.approx(noise) and f"about {noise:g} is gradient noise" in advice.text


def test_a_decay_allows_a_higher_rate_and_leaves_no_noise():
    rates = np.where(STEPS < 1500, 0.01, 0.0001)
    advice = advise(log(0.14, falling(rates=rates) + 14 * rates, rates))
    assert advice.factor == 1.5 and 0 < advice.noise_loss < 0.14 / 50
    assert "already removed" in advice.text


def test_a_short_decay_at_the_end_counts_in_full():
    rates = 0.01 * np.minimum(1, 8 * (1 - STEPS / 2000))
    assert "already removed" in advise(log(0.06, falling(rates=rates), rates)).text


def test_noise_in_biases_and_gains_costs_more_unless_all_parameters_are_flat():
    low, usual, high, flat = (advise(log(0.04, in_scales=share)).factor for share in (0, 0.066, 0.3, 1))
    assert low > usual == flat > high


def test_a_changing_weight_norm_counts_against_a_higher_rate_up_to_a_limit():
    shrunk, same, grown, most, beyond = (advise(log(0.02, growth=each)).factor for each in (1 / 4, 1, 4, 100, 1e6))
    assert same > shrunk == grown > most == beyond


def test_weights_that_start_at_zero_and_settle_have_not_adapted():
    history = log(0.02)
    history[SQUARED_WEIGHTS].values[0] = 0
    assert advise(history).factor == advise(log(0.02)).factor


def test_a_loss_near_its_floor_cannot_keep_falling():
    near, far = (advise(log(0.01, falling(0.4) + offset)).factor for offset in (-1.8, 0))
    assert far > 2 * near > 2


STEEPENING = falling(0.07) - STEPS / 20_000


@pytest.mark.parametrize(
    "noise, losses, factor, words",
    [
        (0.001, STEEPENING, 4, "(1 to 16). After 16 passes over the data, a higher rate may overfit"),
        (0.025, STEEPENING, None, "by the training loss alone 4 times your rate is best"),
        (0.14, STEEPENING, None, "by the training loss alone your rate is about right"),
        (0.5, STEEPENING, 0.3, "Try 0.3 times"),
        (0.018, falling(0.13) + STEPS / 20_000, 2, "Try 2 times"),
        (0.06, falling(0.13) + STEPS / 20_000, 1, "about right"),
    ],
)
def test_on_repeated_data_the_training_loss_asks_for_too_high_a_rate(noise, losses, factor, words):
    advice = advise(log(noise, losses, details={EPOCHS: {"count": 16}}))
    assert advice.factor == factor and words in advice.text


@pytest.mark.parametrize("offset", [-2.09, -2.05, -2, -1.5, -5, 100])
def test_a_constant_in_the_loss_does_not_reverse_the_advice(offset):
    assert advise(log(0.014, falling() + offset, details={EPOCHS: {"count": 1}})).factor >= 2


def test_a_higher_rate_has_a_caveat_only_if_epochs_were_not_counted():
    counted, uncounted = (advise(log(0.02, details=details)) for details in ({EPOCHS: {"count": 2}}, {}))
    assert counted.factor == uncounted.factor and "held-out" in uncounted.text and "held-out" not in counted.text


def test_a_level_loss_with_hardly_any_noise_asks_for_more():
    assert advise(log(1e-5, np.full(2000, 2.0))).factor == 16


def test_optimizers_of_one_loss_add_their_noise():
    first, second, unrelated = log(0.03, shares_loss=True), log(0.11, shares_loss=True), log(1, falling(0.2))
    assert advise(first, others=[second, unrelated]).factor == advise(second, others=[first]).factor == 1
    assert "another optimizer" in advise(first, others=[unrelated]).text


DECLINED = {
    "too short": log(0.01, falling()[:200]),
    "too few steps at its full rate": log(0.01, rates=(STEPS + 1) / 1e5),
    "not finite": log(0.01, np.where(STEPS < 1500, falling(), np.nan)),
    "several losses": log(0.01, details={ALTERNATES: True}),
    "tested with lion.Lion": log(0.01, optimizer="lion.Lion"),
    "updates by hand": log(0.01, optimizer=""),
    "sparse": log(0.01, has_sparse_gradients=True),
    "continues an earlier run": log(0.01, earlier_steps=1000),
    "did not follow the gradient": log(-0.01),
    "100 passes": log(0.01, details={EPOCHS: {"count": 100}}),
    "memorises": log(0.001, 2 / (1 + STEPS / 50), scatter=0.01),
    "as in RL": log(0.01, 2 + np.sin(STEPS / 300)),
    "may be unstable": log(0.05, falling(0.3) + 0.2 * ((STEPS > 900) & (STEPS < 1100))),
    "stability": log(0.0001, scatter=0),
    "is level": log(0.001, np.full(2000, 2.0)),
    "no loss": History({}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_it_declines_with_the_reason(reason):
    advice = advise(DECLINED[reason])
    assert advice[:4] == (None,) * 4 and advice.text.startswith("Cannot tell") and reason in advice.text
    for check in rate_too_high, rate_too_low:
        assert not isinstance(check.check(DECLINED[reason]), Finding)


def test_a_steep_fall_on_new_data_is_not_memorising():
    history = log(0.001, 2 / (1 + STEPS / 50), scatter=0.01, details={EPOCHS: {"count": 1}})
    assert advise(history).factor >= 8


def test_a_warm_restart_is_no_moving_target():
    rates = 0.01 * (1 - STEPS % 500 / 500)
    assert advise(log(0.05, falling(rates=rates) + 20 * rates, rates)).factor is not None


def test_a_bug_comes_first_but_a_wrong_rate_has_a_factor():
    bug, high, low = (Finding("", "", "", check=name) for name in ("sorted-data", "rate-too-high", "rate-too-low"))
    assert "`sorted-data`" in advise(log(0.01), [bug, high]).text
    assert advise(log(0.01), [low]).noise_loss == pytest.approx(0.01)
    assert [advise(log(0.01), each).factor for each in ([bug], [high, bug], [low])] == [None, 0.25, 16]


def test_one_bad_example_is_not_a_rate_that_is_too_high():
    history = log(0.01, np.where(STEPS < 10, 3.0, 2.0))
    history[STEP_NOISE_LOSS].values[-3] = 1e4
    assert rate_too_high.check(history) is None


LEVEL = np.where(STEPS < 10, 3.0, 2.0)


@pytest.mark.parametrize(
    "history, is_found",
    [
        (log(0.5, LEVEL[:150]), True),
        (log(0.1, LEVEL), False),  # too little is at stake
        (log(0.5, LEVEL - 2.5), False),  # a loss without a floor at zero
        (log(0.5, falling(0.8)), False),
        (log(1, np.array([2, 9, 400, 1e9, np.inf, np.nan])), True),
        (log(0.06, np.concatenate([[3, 40], falling()[2:]])), False),  # it recovered
        (log(1, np.array([2, 1.9, 1.8, np.nan, np.nan])), False),  # nothing points to the rate
    ],
)
def test_rate_too_high(history, is_found):
    assert isinstance(rate_too_high.check(history), Finding) == is_found


@pytest.mark.parametrize(
    "history, is_found",
    [
        (log(1e-4, 2.3 - STEPS / 2e4), True),
        (log(1e-2, 2.3 - STEPS / 2e4), False),
        (log(1e-4, 2.3 - STEPS / 1e3), False),  # it gets far
        (log(1e-4, 2 + 0.3 * np.exp(-STEPS / 200)), False),  # it has converged
    ],
)
def test_rate_too_low(history, is_found):
    assert isinstance(rate_too_low.check(history), Finding) == is_found


def test_a_first_batch_that_is_easy_by_chance_is_not_a_rate_that_is_too_high():
    for first in 1.0, 0.21, 0.05:
        history = log(0.08, np.where(STEPS < 10, 1.0, 0.25)[:250], scatter=0)
        history["train/loss"].values[:] *= np.random.default_rng(0).chisquare(2, 250) / 2
        history["train/loss"].values[:5] = first, 1.4, 0.7, 1.2, 0.9
        assert rate_too_high.check(history) is None


def test_a_short_run_is_not_checked():
    for check in rate_too_high, rate_too_low:
        assert check.check(log(0.5, LEVEL[:50])) == NotChecked("a run of 50 steps is too short")
