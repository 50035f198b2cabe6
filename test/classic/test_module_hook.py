"""register and module_hook, used as the older library's README uses them."""

from collections import defaultdict

import oracle
import pytest
import torch
from problems import mlp, normal, with_loss
from torch import nn

import autograd_lib as lib
import curv


def squared_rows(model, inputs, backward):
    """{layer: Σ rowᵀrow / n} over the weight rows that `backward(output)` sends through the hooks."""
    activations, sums = {}, defaultdict(float)

    def accumulate(layer, _, backprops):
        rows = torch.einsum("nl,ni->nli", backprops, activations[layer]).flatten(1)
        sums[layer] += rows.T @ rows / len(rows)

    lib.register(model)
    with lib.module_hook(lambda layer, a, _: activations.update({layer: a})):
        output = model(inputs)
    with lib.module_hook(accumulate):
        backward(output)
    return sums


def problem(loss):
    return with_loss(mlp([3, 4, 3], lambda: nn.SiLU(inplace=True)), normal(5, 3), loss)


@pytest.mark.parametrize(
    ("loss", "backward"),
    [
        ("cross_entropy", lib.backward_hessian),
        ("per_example", lambda output: lib.backward_hessian(output, loss="LeastSquares")),
        ("per_example", lib.backward_jacobian),
    ],
)
def test_hessians_from_hooks_match_the_oracle(loss, backward):
    model, batch, loss = problem(loss)
    expected = oracle.curvature_blocks(model, batch, loss)
    lib.register(model)  # twice is harmless
    sums = squared_rows(model, batch[0], backward)
    for i in (0, 2):
        torch.testing.assert_close(sums[model[i]], expected[f"{i}.weight"])


def test_a_plain_backward_pass_gives_the_empirical_fisher():
    model, batch, loss = problem("summed_cross_entropy")
    expected = oracle.fisher(model, batch, loss, ["0.weight"])
    sums = squared_rows(model, batch[0], lambda output: loss(output, batch[1]).backward())
    torch.testing.assert_close(sums[model[0]], expected)


@pytest.mark.parametrize(("name", "loss"), [("CrossEntropy", "cross_entropy"), ("LeastSquares", "per_example")])
def test_stochastic_hessian_is_unbiased_and_draws_anew(name, loss):
    model, batch, loss = problem(loss)
    expected = oracle.gauss_newton(model, batch, loss, ["0.weight"])
    many, first, second = (
        squared_rows(model, inputs, lambda out: lib.backward_hessian(out, name, stochastic=True))[model[0]]
        for inputs in (batch[0].repeat(copies, 1) for copies in (4000, 5, 5))
    )
    assert not torch.equal(first, second)
    assert (many - expected).norm() < 0.04 * expected.norm()


def test_forward_hook_sees_inputs_and_outputs():
    model, batch, _ = problem("mse")
    expected, seen = [(model[0], batch[0], model[0](batch[0]))], []
    lib.register(model)
    with torch.no_grad(), lib.module_hook(lambda *args: seen.append(args)):
        model(batch[0])
    assert [call[0] for call in seen] == [model[0], model[2]]
    torch.testing.assert_close(seen[0][1:], expected[0][1:])


def test_hook_ends_with_its_block_even_after_an_error():
    model, batch, _ = problem("mse")
    seen = []
    lib.register(model)
    with pytest.raises(KeyError), lib.module_hook(lambda *args: seen.append(args)):
        raise KeyError
    model(batch[0])
    assert not seen


def test_reset_removes_every_hook():
    model, _, _ = problem("mse")
    lib.register(model)
    lib.add_hooks(model)
    lib.reset()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    with pytest.raises(curv.CurvError, match="register"), lib.module_hook(print):
        pass
