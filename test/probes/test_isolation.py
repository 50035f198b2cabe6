"""Probes change neither the training nor the other checks' figures, and their failures stay their own."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from followed import following, printed, verdict_on
from torch import nn
from torch.utils.checkpoint import checkpoint

from curv._logs.history import read_history
from curv._logs.probe_tags import WORST_EXAMPLE, WORST_SHARE
from curv._record.probes import tracer
from curv._record.readers import probe_steps

PROBED = "future-leak", "examples-mix", "drowned-term"


class Once(torch.autograd.Function):
    """Its backward pass uses what it has saved as scratch space, and draws a random number."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(2 + 0 * torch.rand(())) * gradient


class Recomputed(torch.autograd.Function):
    """Its backward pass adds to the layer's `.grad` by itself."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.clone().requires_grad_()).backward(gradient)
        return x.grad, None


def hooked(layers, x):
    hidden = layers(x)
    hidden.register_hook(lambda gradient: gradient + torch.randn(()))
    return hidden


STYLES = {
    "plain": lambda layers, x: layers(x),
    "checkpoint": lambda layers, x: checkpoint(layers[1:], layers[0](x), use_reentrant=False),
    "custom": lambda layers, x: Once.apply(layers(x)),
    "reentrant": lambda layers, x: checkpoint(layers[1:], layers[0](x), use_reentrant=True),
    "hook": hooked,
    "custom Function calls backward": lambda layers, x: Recomputed.apply(layers[0](x), layers[1]),
}


def train(folder, style="plain", length=4, by_hand=False, spoiled=None, **settings):
    """Returns the final state, with that of the random numbers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)), nn.Linear(8, 1))
    with following(folder, **settings):
        optimizer = None if by_hand else torch.optim.SGD(model.parameters(), 0.01)
        for step in range(length):
            x = torch.randn(16, 4)
            y, hidden = x[:, :1].clone(), STYLES[style](model[0], x)
            y[11] += 100 * (step == spoiled)
            model.zero_grad()
            (F.mse_loss(model[1](hidden), y) + 0.01 * hidden.square().mean()).backward()
            if optimizer:
                optimizer.step()
            for value in model.parameters() if by_hand else ():
                value.data -= 0.01 * value.grad
    assert not torch.overrides._get_current_function_mode_stack()
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("style", STYLES)
def test_the_training_is_bit_identical(tmp_path, style):
    plain, probed = train(tmp_path / "run", style), train(tmp_path / "check", style, probes=True, steps=4)
    assert all(map(torch.equal, plain, probed))
    run = verdict_on(tmp_path / "check").runs[0]
    is_probed = style in ("plain", "checkpoint", "custom")
    assert "drowned-term" in run.clean if is_probed else style in run.not_checked["drowned-term"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_other_figures_are_those_of_curv_run(tmp_path, by_hand):
    states = [train(tmp_path / str(on), length=30, by_hand=by_hand, spoiled=23, probes=on) for on in (False, True)]
    read, probed = (read_history(tmp_path / str(on)) for on in (False, True))
    assert all(map(torch.equal, *states))
    for tag, series in read.items():
        np.testing.assert_array_equal(probed[tag], series, err_msg=tag)
    assert set(PROBED) <= set(verdict_on(tmp_path / "True").runs[0].clean)
    assert (probed[WORST_EXAMPLE].steps[0], probed[WORST_EXAMPLE].values[0]) == (23, 11)
    assert probed[WORST_SHARE].values[0] > 0.9
    assert by_hand or {"hessian/sharpness", "total/noise_scale"} <= probed.keys()
    assert {verdict_on(tmp_path / "False").runs[0].not_checked[check] for check in PROBED} == {"needs curv check"}


@pytest.mark.parametrize(
    ("module", "name"), [(probe_steps, "next_inputs"), (probe_steps, "obstacle_to_probes"), (tracer, "_note_target")]
)
def test_a_probe_that_fails_is_not_checked(tmp_path, monkeypatch, module, name):
    plain = train(tmp_path / "run")
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    assert all(map(torch.equal, plain, train(tmp_path / "check", probes=True)))
    verdict = verdict_on(tmp_path / "check")
    assert not verdict.failure and not verdict.runs[0].findings
    assert "curv's probe failed with ZeroDivisionError" in verdict.runs[0].not_checked["future-leak"]
    assert "Not checked: future-leak" in printed(tmp_path / "check")


def test_a_mode_of_the_scripts_own_ends_with_its_block(tmp_path):
    model = nn.Linear(2, 2)
    with following(tmp_path, probes=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            model(torch.randn(4, 2)).sum().backward()
            with torch.device("meta"):
                optimizer.step()
            assert torch.empty(1).is_cpu


def test_a_probed_graph_is_freed_as_the_script_asked(tmp_path):
    model = nn.Linear(2, 2)
    with following(tmp_path, probes=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(3):
            factor = torch.randn(4, 2)
            loss, saved = (model(torch.randn(4, 2)) * factor).sum(), weakref.ref(factor)
            del factor
            loss.backward(retain_graph=step == 2)
            assert (saved() is not None) == (step == 2)
            optimizer.step()
