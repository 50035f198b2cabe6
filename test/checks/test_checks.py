"""Findings on real runs with a known fault. benchmarks/findings.py scores them at large."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F
from followed import followed, following, printed
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import curv
from curv._checks import run_checks
from curv._checks.registry import FAILED
from curv._logs.history import History, Series, read_history


def findings(history):
    results = run_checks(history)
    assert not [reason for reason in results.not_checked.values() if reason.startswith(FAILED)]
    return results.findings


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 2))


def run(folder, model, meddle=lambda step, groups, x: None, steps=30, rate=0.02):
    def train():
        layers = [{"params": layer.parameters()} for layer in model if isinstance(layer, nn.Linear)]
        optimizer = torch.optim.SGD(layers, rate)
        for step in range(steps):
            x = torch.randn(32, 8)
            meddle(step, optimizer.param_groups, x)
            F.mse_loss(model(x), x[:, :2]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return findings(followed(folder, train))


def test_a_blow_up_is_traced_to_where_it_began_not_where_the_nan_surfaced(tmp_path):
    def meddle(step, groups, x):
        groups[1]["lr"] = 1e4 if step == 61 else 0.02

    found = run(tmp_path, network(), meddle, steps=80)[0]
    loss = read_history(tmp_path)["train/loss"]
    assert (found.step, found.layer) == (61, "2") and loss.steps[~np.isfinite(loss.values)][0] > 62
    assert found.check == "blow-up" and loss.steps.tolist() == list(range(80))
    assert "! The run blew up at step 61, in `2`." in printed(tmp_path)


def test_a_rate_that_is_too_high_for_all_layers_gets_the_advice_to_warm_up(tmp_path):
    found = run(tmp_path, network(), rate=5)[0]
    assert found.step < 3 and "warm-up" in found.advice


def test_first_updates_that_replace_the_weights_are_blamed_on_the_rate_though_the_loss_recovers(tmp_path):
    def train():
        model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 2))
        optimizer = torch.optim.RMSprop(model.parameters(), 0.1)
        for _ in range(90):
            x = torch.randn(32, 8)
            F.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
            optimizer.step(), optimizer.zero_grad()

    found = findings(history := followed(tmp_path, train))[0]
    losses = history["train/loss"].values
    assert losses[-10:].min() < losses[0] / 2
    assert found.check == "rate-too-high" and found.advice.startswith("Try 0.25 times")


def test_a_bad_batch_accuses_no_layer(tmp_path):
    (found,) = run(tmp_path, network(), lambda step, groups, x: step == 23 and x[0].fill_(torch.nan))
    assert (found.step, found.layer) == (23, None) and "batch" in found.advice and "blew up" in found.evidence


def test_a_gradient_that_is_not_finite_names_the_layer_where_it_starts(tmp_path):
    model = network()
    model[2].register_forward_hook(lambda layer, inputs, output: output + (0 * output).sqrt())
    (found,) = run(tmp_path, model, steps=4)
    assert (found.step, found.layer) == (0, "2")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: model[2].weight.mul_(40), ["Layer `2` starts with weights that are too large"]),
        (lambda model: model[2].bias.fill_(-20), ["Layer `2` gets no gradient"]),
        (lambda model: model[2].requires_grad_(False), []),
        (lambda model: model[5].weight.zero_(), []),
    ],
)
def test_faults_and_habits_at_the_start(tmp_path, change, expected):
    model = network()
    with torch.no_grad():
        change(model)
    assert [found.title for found in run(tmp_path, model, rate=1e-3)] == expected


@pytest.mark.parametrize("clipped", [False, True])
def test_a_gradient_that_is_lost_between_records_is_traced_by_the_weights(tmp_path, clipped):
    model = network()

    def meddle(step, groups, x):
        if step == 57:
            model[2].register_forward_hook(lambda layer, inputs, output: output + (0 * output).sqrt())
            for parameter in model.parameters() if clipped else ():
                parameter.register_hook(lambda gradient: gradient * torch.nan)

    (found,) = run(tmp_path, model, meddle, steps=60)
    assert 57 not in read_history(tmp_path)["2/grad_share"].steps
    assert (found.step, found.layer) == (57, None if clipped else "2")


@pytest.mark.parametrize("reaction", ["scaler", "break", "clip"])
def test_a_lost_loss_that_no_step_follows_is_still_a_blow_up(tmp_path, reaction):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1.0, enabled=reaction == "scaler")

    def train():
        optimizer = torch.optim.SGD([{"params": model[index].parameters()} for index in (0, 2, 4, 5)], 0.02)
        for step in range(230):  # enough to halve the scale to zero
            optimizer.param_groups[1]["lr"] = 1e25 if step == 61 else 0.02
            x = torch.randn(32, 8)
            loss = F.mse_loss(model(x), x[:, :2])
            if reaction == "break" and not loss.isfinite():
                return [loss, optimizer]
            scaler.scale(loss).backward()
            del loss
            nn.utils.clip_grad_norm_(model.parameters(), 9, error_if_nonfinite=reaction == "clip")
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    with pytest.raises(RuntimeError) if reaction == "clip" else nullcontext():
        followed(tmp_path, train)
    (found,) = findings(read_history(tmp_path))
    assert (found.step, found.layer) == (61, "2")


def test_the_verdict_keeps_a_lost_run_beside_lesser_findings(tmp_path):
    model = network()
    model[0].unused = nn.Linear(2, 2)
    assert len(run(tmp_path, model, lambda step, groups, x: step == 23 and x[0].fill_(torch.nan), rate=1e-5)) == 2
    assert "! The batch of step 23 holds a bad example." in printed(tmp_path)


def test_weights_that_never_change(tmp_path):
    assert [found.title for found in run(tmp_path, network(), rate=0)] == ["The weights never change"]


def test_a_log_of_the_first_release_has_no_findings():
    assert findings(read_history(Path(__file__).parents[1] / "fixtures" / "log-v1.jsonl")) == []


TAGS = ["train/loss", *(f"{layer}/{tag}" for layer in "ab" for tag in ("grad_share", "update_ratio", "weight_scale"))]
NUMBERS = st.sampled_from([0, 0.01, 1, -1, 50, 1e300, np.inf, np.nan])


@pytest.mark.filterwarnings("error")
@given(st.fixed_dictionaries(dict.fromkeys(TAGS, st.dictionaries(st.integers(0, 8), NUMBERS))))
def test_any_log_gives_findings_about_its_own_steps_and_layers(rows):
    series = {tag: Series(*map(np.array, zip(*sorted(row.items()), strict=True))) for tag, row in rows.items() if row}
    for found in findings(History(series)):
        assert found.layer in ("a", "b", None) and 0 <= found.step <= 8


def test_a_loss_that_grows_for_long_before_it_is_lost_is_put_down_to_the_rate(tmp_path):
    with curv.RunLog(tmp_path) as log:
        for step, loss in enumerate([1.0] * 30 + [3.0**k for k in range(1, 20)] + [np.inf]):
            log.scalars(step, {"train/loss": loss})
    (finding,) = findings(read_history(tmp_path))
    assert finding.step == 29 and "lower rate" in finding.advice


@pytest.mark.parametrize(("ending", "steps"), [([3.0**k for k in range(1, 20)], [29]), ([1e6], []), ([20.0] * 9, [])])
def test_a_finite_loss_has_blown_up_if_it_stays_far_above_its_start(ending, steps):
    losses = np.array([1.0] * 30 + ending)
    assert [found.step for found in findings(History({"train/loss": Series(np.arange(len(losses)), losses)}))] == steps


def curve(*pieces, noise=0.05):
    """Straight pieces of (steps, from, to), with noise."""
    values = np.concatenate([np.linspace(start, stop, steps) for steps, start, stop in pieces])
    values += noise * np.random.default_rng(0).standard_normal(len(values))
    return History({"train/loss": Series(np.arange(len(values)), values)})


@pytest.mark.parametrize(
    "pieces",
    [
        [(100, 2.3, 0.6), (200, 0.6, 0.5), (300, 2.3, 2.3)],  # a classifier back at chance
        [(100, 2.3, 0.6), (200, 0.6, 0.5), (20, 6, 2.3), (40, 2.3, 2.3)],
        [(20, 50, 1), (280, 1, 1), (100, 4, 4)],  # still far under its first loss
        [(300, 0.3, 0.3), (100, 2.3, 2.3)],  # a fine-tune that had made no progress
        [(100, 1, -4), (200, -4, -5), (100, 0.5, 0.5)],
        [(100, -100, -103), (200, -103, -103), (100, -100, -100)],
        [(100, 0, -4), (200, -4, -5), (8, 1e4, 1e9)],
    ],
)
def test_a_loss_that_rises_and_stays_up(pieces):
    (found,) = findings(curve(*pieces))
    assert found.check == "blow-up" and found.step == 299


@pytest.mark.parametrize(
    "pieces",
    [
        [(100, 2.3, 0.5), (200, 0.5, 0.5), (30, 2.3, 0.5), (100, 0.5, 0.5)],  # a spike
        [(100, 2.3, 0.5), (200, 0.5, 0.5), (100, 1.6, 0.9)],  # a restart that is recovering
        [(100, 2.3, 0.5), (200, 0.5, 0.5), (100, 0.8, 0.8)],
        [(100, 1, 0.5), (2000, 0.5, 3)],  # a slow rise, as of a generator's loss
        [(100, 2.3, 0.5), (200, 0.5, 0.5), (12, 2.3, 2.3)],  # a few hard batches at the end
        [(2000, 0, 0)],
        [(1000, 1, -5)],
    ],
)
def test_a_rise_that_is_small_slow_or_passing_is_no_finding(pieces):
    assert findings(curve(*pieces)) == []


@given(st.integers(0, 2**32), st.integers(40, 3000), st.sampled_from([0, 0.9]), st.floats(-3, 3))
def test_noise_around_a_level_is_no_finding(seed, steps, memory, level):
    noise = scipy.signal.lfilter([1], [1, -memory], np.random.default_rng(seed).standard_normal(steps))
    assert findings(History({"train/loss": Series(np.arange(steps), level + noise)})) == []


def test_a_jump_of_the_rate_is_named_as_the_cause(tmp_path):
    history = curve((100, 2.3, 0.6), (200, 0.6, 0.5), (300, 2.3, 2.3))
    rates = Series(np.arange(600), np.where(np.arange(600) < 297, 0.02, 0.6))
    (found,) = findings(History({**history, "train/learning_rate": rates}))
    assert found.step == 297 and "from 0.02 to 0.6" in found.evidence


def test_a_player_of_a_gan_may_lose_ground():
    history = curve((100, 1.4, 0.3), (200, 0.3, 0.3), (300, 1.4, 1.4))
    history.details["curv/alternates"] = True
    assert findings(history) == [] and "take turns" in run_checks(history).not_checked["blow-up"]


@pytest.mark.parametrize("form", [{"picks_outputs": True}, {"is_weighted": True}])
def test_a_policys_loss_may_return_to_zero(form):
    history = curve((100, 0, -3), (200, -3, -3), (300, -1, -1))
    assert [found.check for found in findings(history)] == ["blow-up"]
    history.details["curv/loss_form"] = {"is_opaque": False, "fragile": [], **form}
    assert findings(history) == []


def test_a_slow_rise_with_a_growing_rate():
    history = curve((100, 2.3, 0.6), (400, 0.6, 0.6), (1000, 0.6, 2.3))
    (found,) = findings(History({**history, "train/learning_rate": Series(np.arange(1500), 1.01 ** np.arange(1500))}))
    assert "while the rate grew" in found.evidence and findings(history) == []


def test_a_loss_that_falls_without_bound():
    (found,) = findings(History({"train/loss": Series(np.arange(100), -(1.5 ** np.arange(100)))}))
    assert "without bound" in found.evidence


@pytest.mark.parametrize("steps", [60, 220])  # by the second, the scale is zero
def test_a_scaler_that_skips_every_step(tmp_path, steps):
    model, scaler = network(), torch.amp.GradScaler("cpu")

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for step in range(steps):
            loss = model(torch.randn(8, 8)).square().mean() + (model[0].bias * (step < 30)).abs().sum().sqrt()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    (found,) = findings(history := followed(tmp_path, train))
    assert found.step == 30 and "GradScaler" in found.evidence and np.isfinite(history["train/loss"].values).all()


def test_a_last_update_that_leaves_nan(tmp_path):
    model = network()
    with following(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for step in range(58):
            (model(torch.randn(8, 8)).square().mean() + (model[2].bias * (step < 57)).abs().sum().sqrt()).backward()
            model[2].weight.grad += model[2].bias.grad[0] * 0
            optimizer.step()
            optimizer.zero_grad()
    (found,) = findings(read_history(tmp_path))
    assert (found.step, found.layer) == (57, "2")


class Experts(nn.Module):
    """Its weights have the inputs first, and each head has one step in five."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 512, 2) / 512**0.5)
        self.stem, self.heads = nn.Linear(8, 512), nn.ModuleList(nn.Linear(2, 2) for _ in range(5))


def test_other_layouts_heads_that_take_turns_and_a_loss_of_zero_are_healthy(tmp_path):
    model = Experts()

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1000):
            output = model.heads[step % 5]((model.stem(torch.randn(8, 8)) @ model.weight).sum(0))
            (output.square().mean() * (step < 500 or step == 999)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert findings(followed(tmp_path, train)) == []
