"""Findings on real runs with a known fault. benchmarks/findings.py scores them at large."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from followed import followed
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import curv
from curv._findings import findings
from curv._logs.history import History, Series, read_history

STARVED = 1e-9  # a share of time that pays for nothing beyond what every run gets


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

    return findings(followed(folder, train, STARVED))


def test_a_blow_up_is_traced_to_where_it_began_not_where_the_nan_surfaced(tmp_path, capsys):
    def meddle(step, groups, x):
        groups[1]["lr"] = 1e4 if step == 61 else 0.02

    found = run(tmp_path, network(), meddle, steps=80)[0]
    loss = read_history(tmp_path)["train/loss"]
    assert (found.step, found.layer) == (61, "2") and loss.steps[~np.isfinite(loss.values)][0] > 62
    assert set(range(59, 66)) <= set(loss.steps) and 58 not in loss.steps  # all since the last regular record
    assert "! The run blew up at step 61, in `2`." in capsys.readouterr().err


def test_a_rate_that_is_too_high_for_all_layers_gets_the_advice_to_warm_up(tmp_path):
    found = run(tmp_path, network(), rate=5)[0]
    assert found.step < 3 and "warm-up" in found.advice


def test_a_bad_batch_accuses_no_layer(tmp_path):
    (found,) = run(tmp_path, network(), lambda step, groups, x: step == 23 and x[0].fill_(torch.nan))
    assert (found.step, found.layer) == (23, None) and "batch" in found.advice


def test_a_gradient_that_is_not_finite_names_the_layer_where_it_starts(tmp_path):
    model = network()
    model[2].register_forward_hook(lambda layer, inputs, output: output + (0 * output).sqrt())
    (found,) = run(tmp_path, model, steps=4)
    assert (found.step, found.layer) == (0, "2")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: model[2].weight.mul_(40), ["`2` starts with weights that are too large"]),
        (lambda model: model[2].bias.fill_(-20), ["`2` gets no gradient"]),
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
        if step == 61:
            model[2].register_forward_hook(lambda layer, inputs, output: output + (0 * output).sqrt())
            for parameter in model.parameters() if clipped else ():
                parameter.register_hook(lambda gradient: gradient * torch.nan)

    (found,) = run(tmp_path, model, meddle, steps=64)
    assert 61 not in read_history(tmp_path)["2/grad_share"].steps
    assert (found.step, found.layer) == (61, None if clipped else "2")


@pytest.mark.parametrize("reaction", ["scaler", "exit", "clip"])
def test_a_lost_loss_that_no_step_follows_is_still_a_blow_up(tmp_path, reaction):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1.0, enabled=reaction == "scaler")

    def train():
        optimizer = torch.optim.SGD([{"params": model[index].parameters()} for index in (0, 2, 4, 5)], 0.02)
        for step in range(230):  # enough to halve the scale to zero
            optimizer.param_groups[1]["lr"] = 1e25 if step == 61 else 0.02
            x = torch.randn(32, 8)
            loss = F.mse_loss(model(x), x[:, :2])
            if reaction == "exit" and not loss.isfinite():
                sys.exit(1)
            scaler.scale(loss).backward()
            del loss
            nn.utils.clip_grad_norm_(model.parameters(), 9, error_if_nonfinite=reaction == "clip")
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    with nullcontext() if reaction == "scaler" else pytest.raises((SystemExit, RuntimeError)):
        followed(tmp_path, train, STARVED)
    (found,) = findings(read_history(tmp_path))
    assert (found.step, found.layer) == (61, "2")


def test_the_verdict_keeps_the_blow_up_behind_lesser_findings(tmp_path, capsys):
    model = network()
    model[0].weight.data.mul_(40)
    model[0].unused = nn.Linear(2, 2)
    assert len(run(tmp_path, model, lambda step, groups, x: step == 23 and x[0].fill_(torch.nan), rate=1e-5)) == 3
    assert "! The run blew up at step 23." in capsys.readouterr().err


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
