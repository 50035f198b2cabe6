import pytest
import torch
from torch import nn, optim

from curv import CurvError
from curv._optimizers import denominators

WITHOUT_MOMENTUM = [
    lambda p: optim.Adam(p, lr=1, betas=(0.0, 0.9), eps=0.1),
    lambda p: optim.Adam(p, lr=1, betas=(0.0, 0.5), amsgrad=True),
    lambda p: optim.AdamW(p, lr=1, betas=(0.0, 0.99), weight_decay=0, fused=True),
    lambda p: optim.RMSprop(p, lr=1, eps=0.1),
    lambda p: optim.RMSprop(p, lr=1, centered=True),
]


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
