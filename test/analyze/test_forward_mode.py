"""Under sampled labels, the total's `grad_curv` must be the exact method's, by forward mode or without it."""

import pytest
import torch
import torch.nn.functional as F
from loop import Net, normal
from torch import nn

import curv


class Doubling(torch.autograd.Function):
    """Its forward-mode and backward derivatives differ, as with a surrogate gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)
    jvp = staticmethod(lambda ctx, tangent: tangent)


def with_a_teacher(m, x):
    with torch.no_grad():
        gate = m.a(x).sigmoid()
    return m.b(m.a(x).tanh() * gate)


def with_a_hook(m, x):
    hidden = m.a(x)
    hidden.register_hook(lambda gradient: 2 * gradient)
    return m.b(hidden.tanh()) + hidden


def with_an_inner_loss(m, x):
    return m.b(x) * F.cross_entropy(m.a(x), torch.zeros(len(x)).long(), reduction="none")[:, None]


def with_a_view(m, x):
    hidden = m.a(x)
    with torch.no_grad():
        gate = hidden[:, :1]
    return m.b(hidden * gate)


def with_an_inner_derivative(m, x):
    (slope,) = torch.autograd.grad(m.a(x := x.clone().requires_grad_()).sin().sum(), x)
    return m.b(m.a(x.detach() + slope).tanh())


def with_a_tied_padding_row(m, x):
    return F.embedding((x > 0).long(), m.a.weight, padding_idx=0).sum(1).tanh() @ m.a.weight.T + m.b(x)


# From "hook" on, forward mode fails or sees another Jacobian than the backward pass does.
MODELS = {
    "plain": lambda m, x: m.b(m.a(x).relu_()),
    "transposed weight": lambda m, x: m.b(m.a(x).tanh() @ m.a.weight.T),
    "no_grad": with_a_teacher,
    "detach": lambda m, x: m.b(m.a(x).tanh() @ m.a.weight.detach()),
    "hook": with_a_hook,
    "custom Function": lambda m, x: m.b(Doubling.apply(m.a(x)).tanh()),
    "view under no_grad": with_a_view,
    "inner derivative": with_an_inner_derivative,
    "padding_idx": with_a_tied_padding_row,
    "inner loss": with_an_inner_loss,
    "unseen use": lambda m, x: m.b(m.a(x).tanh() @ m.a.weight.H),
}
LOSSES = {
    "cross-entropy": lambda output, y: F.cross_entropy(output / 0.7, y, label_smoothing=0.1),
    "scaled in place": lambda output, y: F.mse_loss(output.mul_(3), F.one_hot(y, 4).double()),
}


# In a training step, an inner loss is taken for a part of the outer one.
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("name", "as_step"), [(name, False) for name in MODELS] + [(name, True) for name in MODELS if name != "inner loss"]
)
def test_grad_curv_with_sampled_labels_equals_the_exact_value(name, loss, as_step):
    model, batch = Net(MODELS[name], a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (normal(7, 4), torch.arange(7) % 4)
    options = {"training_step": lambda b: LOSSES[loss](model(b[0]), b[1])} if as_step else {"loss": LOSSES[loss]}
    exact, sampled = (curv.analyze(model, batch, samples=samples, **options).total for samples in (None, 1))
    assert "grad_curv" not in sampled.rough
    assert sampled["grad_curv"] == pytest.approx(exact["grad_curv"], rel=1e-9)


def test_float16_with_small_inputs_to_a_layer_norm():
    """Torch's forward mode overflows on them."""
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.LayerNorm(16), nn.Linear(16, 4)).half()
    batch = torch.randn(8, 6).half() / 50, torch.arange(8) % 4
    exact, sampled = (curv.analyze(model, batch, F.cross_entropy, samples=samples).total for samples in (None, 1))
    assert "grad_curv" not in sampled.rough
    assert sampled["grad_curv"] == pytest.approx(exact["grad_curv"], rel=1e-2)
