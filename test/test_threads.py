"""curv's calls repeat their own random draws, and never those of another thread."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import curv
from curv._state import random_state
from curv._state.random_state import draws_undone

CPU = torch.device("cpu")


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def draw():
    return torch.rand((), dtype=torch.float64).item(), random.random(), np.random.rand()


class Noisy(nn.Sequential):
    def __init__(self, meanwhile=lambda: None):
        super().__init__(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))
        self.meanwhile = meanwhile

    def forward(self, x):
        self.meanwhile()
        return super().forward(x * (1 + random.random()) + np.random.beta(2, 2))


def product(*arguments):
    operator = curv.curvature(*arguments, kind="hessian")
    return torch.stack([operator @ torch.ones(operator.shape[0]) for _ in range(2)])


def level(model, batch, loss):
    return curv.tune(model, batch, loss, optimizer=torch.optim.SGD(model.parameters(), 0.1), steps=20).level


CALLS = {
    "per_example_grads": curv.per_example_grads,
    "analyze": lambda *arguments: curv.analyze(*arguments).total["H_fro"],
    "critical_batch": lambda *arguments: curv.critical_batch(*arguments).noise.low,
    "curvature": product,
    "rollout_snr": lambda model, batch, _: curv.rollout_snr(model, batch, "grpo", 4, method="sample", samples=4),
    "tune": level,
}


@pytest.fixture
def _alone(monkeypatch):
    """Whatever threads the test runner has."""
    monkeypatch.setattr(random_state, "has_other_threads", lambda: False)


def run(call, meanwhile=lambda: None):
    seed()
    model, batch = Noisy(meanwhile), (torch.randn(12, 3), torch.arange(12) % 2)
    seed()
    return call(model, batch, F.cross_entropy)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("begins", ["before", "during"])
def test_another_thread_draws_what_it_would_have_and_the_result_is_the_same(call, begins, monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    with monkeypatch.context() as patch:
        patch.setattr(random_state, "has_other_threads", lambda: False)
        expected = run(call)
    drawn = []
    with ThreadPoolExecutor(1) as pool:
        if begins == "before":
            pool.submit(int).result()
        else:
            monkeypatch.setattr(random_state, "has_other_threads", lambda: bool(drawn))
        result = run(call, lambda: drawn.append(pool.submit(draw).result()))
    drawn.append(draw())
    assert_close(result, expected, rtol=0, atol=0)
    seed()
    assert len(drawn) > 2 and drawn == [draw() for _ in drawn]


@pytest.mark.usefixtures("_alone")
def test_a_thread_that_starts_after_the_call_drew_finds_the_generators_as_they_were():
    seed()
    first, second = draw(), draw()
    seed()
    patched = threading.Thread.start, random.random, np.random.rand, torch.random.default_generator
    with draws_undone(CPU):
        own = [draw()]
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(draw).result()
        own.append(draw())
    assert (own, other, draw()) == ([first, second], first, second)
    assert patched == (threading.Thread.start, random.random, np.random.rand, torch.random.default_generator)


@pytest.fixture
def _with_other_threads(monkeypatch):
    monkeypatch.setattr(random_state, "has_other_threads", lambda: True)


@pytest.mark.usefixtures("_with_other_threads")
def test_private_draws_are_those_of_the_global_generators():
    def draws():
        x = torch.ones(4, 3, 8)
        return [
            *(torch.randperm(9), torch.randint(5, (4,)), torch.randn_like(x), torch.normal(0, x)),
            *(F.scaled_dot_product_attention(x, x, x, dropout_p=0.4), nn.GRU(8, 3, 2, dropout=0.5)(x)[0]),
            *(torch.distributions.Beta(1.0, 2.0).sample(), torch.multinomial(x[0], 2), F.rrelu(-x, training=True)),
            *(torch.rand(2, generator=torch.Generator()), random.gauss(0, 1), np.random.permutation(9)),
        ]

    with draws_undone(CPU):
        private = draws()
    assert_close(private, draws(), rtol=0, atol=0)


@pytest.mark.usefixtures("_with_other_threads")
def test_a_checkpoint_repeats_its_dropout():
    x = torch.ones(64, requires_grad=True)
    with draws_undone(CPU):
        output = checkpoint(F.dropout, x, use_reentrant=False)
        output.sum().backward()
    assert torch.equal(x.grad, output)


class Dropped(torch.autograd.Function):
    generate_vmap_rule = True
    forward, setup_context = staticmethod(lambda x: F.dropout(x)), staticmethod(lambda *_: None)


@pytest.mark.usefixtures("_with_other_threads")
def test_a_custom_function_runs_under_vmap_and_draws_privately():
    """transformers 4 builds its masks so."""
    dropped, before = torch.vmap(Dropped.apply, randomness="different"), torch.get_rng_state()
    with draws_undone(CPU):
        private = dropped(torch.ones(4, 16))
    assert torch.equal(torch.get_rng_state(), before) and torch.equal(private, dropped(torch.ones(4, 16)))


@pytest.mark.usefixtures("_with_other_threads")
def test_a_higher_order_operator_may_be_defined_during_a_call():
    class Doubling(torch._ops.HigherOrderOperator):
        def __call__(self, x):
            return super().__call__(x)

    with draws_undone(CPU):
        doubling = Doubling("curv_test_doubling")
        for key in torch.DispatchKey.AutogradCPU, torch.DispatchKey.CPU:
            doubling.py_impl(key)(lambda x: 2 * x)
        assert doubling(torch.ones(())) == 2


@pytest.mark.parametrize("alone", [True, False])
def test_the_users_own_generators_are_rewound_unless_another_thread_may_share_them(alone, monkeypatch):
    def generators():
        return torch.Generator(), random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def draw_from(first, *others):
        return [torch.rand((), generator=first).item(), *(other.random() for other in others)]

    def loss(output, y):
        return F.mse_loss(output, y + sum(draw_from(*own)))

    monkeypatch.setattr(random_state, "has_other_threads", lambda: not alone)
    own = generators()
    level(nn.Linear(3, 1), (torch.randn(12, 3), torch.randn(12, 1)), loss)
    assert [a == b for a, b in zip(draw_from(*own), draw_from(*generators()), strict=True)] == [alone] * 4


@pytest.mark.parametrize("name", ["analyze", "critical_batch", "curvature"])
def test_a_loaders_own_generator_is_rewound(name):
    examples = list(zip(torch.randn(12, 3), torch.arange(12) % 2, strict=True))
    loader = DataLoader(examples, 4, shuffle=True, generator=torch.Generator())
    CALLS[name](nn.Linear(3, 2), loader, F.cross_entropy)
    assert torch.equal(loader.generator.get_state(), torch.Generator().get_state())


class Augmented:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.random.mtrand._rand.rand()  # as scipy and `from numpy.random import rand` reach it


@pytest.mark.usefixtures("_with_other_threads")
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_a_loaders_workers_seed_their_own_generators():
    with draws_undone(CPU):
        assert len(set(map(float, DataLoader(Augmented(), None, num_workers=2)))) == 4
