import pytest
import torch
from torch import nn, optim

from curv import CurvError
from curv._optimizers import divisors

WITHOUT_MOMENTUM = [
    lambda p: optim.Adam(p, lr=1, betas=(0.0, 0.9), eps=0.1),
    lambda p: optim.Adam(p, lr=1, betas=(0.0, 0.5), amsgrad=True),
    lambda p: optim.AdamW(p, lr=1, betas=(0.0, 0.99), weight_decay=0, fused=True),
    lambda p: optim.RMSprop(p, lr=1, eps=0.1),
    lambda p: optim.RMSprop(p, lr=1, centered=True),
]


def denominators(optimizer, parameters):
    return {name: divisor.on(None) for name, divisor in divisors(optimizer, parameters).items()}


def stepped(build, steps=4):
    weight = nn.Parameter(torch.randn(3, 2, dtype=torch.float64))
    optimizer = build([weight])
    for _ in range(steps):
        before = weight.detach().clone()
        weight.grad = torch.randn_like(weight)
        optimizer.step()
    return weight, optimizer, before - weight.detach()


@pytest.mark.parametrize("build", WITHOUT_MOMENTUM)
def test_the_optimizers_own_update_is_the_gradient_over_d(build):
    weight, optimizer, update = stepped(build)
    torch.testing.assert_close(weight.grad / denominators(optimizer, {"w": weight})["w"], update)


@pytest.mark.parametrize("build", WITHOUT_MOMENTUM)
@pytest.mark.parametrize("steps", [0, 4, 30])
def test_an_unseen_coordinate_gets_the_d_of_the_next_step_and_the_others_keep_theirs(build, steps):
    weight, other = (nn.Parameter(torch.zeros(4, dtype=torch.float64)) for _ in range(2))
    optimizer = build([weight, other])
    other.grad = torch.ones_like(other)
    optimizer.step()
    for step in range(steps):
        weight.grad = (-1) ** step * weight.new_tensor([1, 2, 0, 0])
        optimizer.step()
    divisor, before = divisors(optimizer, {"w": weight})["w"], weight.detach().clone()
    weight.grad = weight.new_tensor([2, 1, 0.3, 0])
    found = divisor.on(weight.grad)
    optimizer.step()
    assert found[2].item() == pytest.approx(0.3 / (before - weight)[2].item(), rel=1e-12)
    kept = [0, 1, 3] if steps else [3]
    assert torch.equal(found[kept], divisor.on(None)[kept])


def test_a_moment_that_has_decayed_counts_as_unseen_but_a_smaller_batch_does_not_make_one():
    weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))
    adam = optim.Adam([weight], lr=1, betas=(0.0, 0.9))
    for step in range(150):
        weight.grad = weight.new_tensor([1, 1, step == 0])
        adam.step()
    divisor, before = divisors(adam, {"w": weight})["w"], weight.detach().clone()
    assert torch.equal(divisor.on(weight.new_tensor([20, 20, 0])), divisor.on(None))
    weight.grad = torch.ones_like(weight)
    adam.step()
    torch.testing.assert_close(divisor.on(weight.grad), 1 / (before - weight.detach()))
    assert divisor.on(None)[2] < 1e-3


def test_wrappers():
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    weight, optimizer, update = stepped(WITHOUT_MOMENTUM[0])
    for wrapper in (Accelerator(cpu=True).prepare(optimizer), LightningOptimizer(optimizer)):
        torch.testing.assert_close(weight.grad / denominators(wrapper, {"w": weight})["w"], update)


def test_sgd_has_none_and_an_unused_parameter_is_left_out():
    weight, sgd, _ = stepped(optim.SGD)
    assert denominators(sgd, {"w": weight}) == denominators(None, {"w": weight}) == {}
    unused = nn.Parameter(torch.ones(2))
    _, adam, _ = stepped(lambda p: optim.Adam([*p, unused]))
    assert denominators(adam, {"unused": unused})["unused"].rsqrt().tolist() == [0, 0]
    assert len(adam.state) == 1


def test_refusals():
    weight, adam, _ = stepped(optim.Adam)
    for optimizer, message in [
        (optim.Adam([weight]), "no step yet"),
        (optim.Adagrad([weight]), "Adagrad"),
        (optim.lr_scheduler.StepLR(adam, 1), "StepLR"),
        (stepped(optim.Adam)[1], "does not hold"),
    ]:
        with pytest.raises(CurvError, match=message):
            denominators(optimizer, {"w": weight})
