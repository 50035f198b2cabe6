"""Per-example gradients by a loop of plain backward passes, and a comparison of curv's with them."""

import torch
from torch import nn

import curv


def squared_error(output, targets):
    return (output - targets).square().flatten(1).sum(1)


def gradients(model, losses):
    """`losses` has one entry for each example, all from one graph, so that dropout is the same."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = [torch.autograd.grad(x, list(named.values()), retain_graph=True, materialize_grads=True) for x in losses]
    return {name: torch.stack([g.to_dense() for g in each]) for name, *each in zip(named, *rows, strict=True)}


def assert_close(found, expected, rtol=1e-10):
    """Each parameter's error, relative to its own gradients; those that are only rounding count as zero."""
    assert list(found) == list(expected)
    floor = 1e-3 * max(float(value.double().norm()) for value in expected.values())
    for name, value in expected.items():
        assert found[name].shape == value.shape, name
        assert (found[name].double() - value).norm() <= rtol * max(value.double().norm(), floor), name


def sq_norms(grads):
    return {name: value.double().reshape(len(value), -1).square().sum(1) for name, value in grads.items()}


def assert_matches(model, inputs, rtol=1e-10, **options):
    """Checks gradients and norms, and returns the parameters that took the general route."""
    state = torch.get_rng_state()
    arguments = [x.clone() for x in (inputs if isinstance(inputs, tuple) else (inputs,))]
    output = model(*arguments)
    targets = torch.randn_like(output)
    expected = gradients(model, squared_error(output, targets))
    torch.set_rng_state(state)
    batch = inputs, targets
    assert_close(curv.per_example_grads(model, batch, squared_error, **options), expected, rtol)
    assert_close(curv.per_example_sq_norms(model, batch, squared_error, **options), sq_norms(expected), rtol)
    report = curv.analyze(model, batch, squared_error, samples=1, **options)
    return {name for name, block in report.items() if block.route == "general"}


class Net(nn.Module):
    """A float64 model from a function of (self, *inputs) and its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.double()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)
