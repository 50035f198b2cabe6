"""What every entry point owes its caller, whichever room it lives in."""

import itertools
import math
import signal
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import curv


def flat(parts):
    return torch.cat([part.flatten() for part in parts.values()])


def product(*arguments, **options):
    operator = curv.curvature(*arguments, **options)
    return operator @ torch.linspace(-1, 1, operator.shape[0])


def report(*arguments, **options):
    total = curv.analyze(*arguments, samples=1, params="0.bias", **options).total
    return torch.tensor([total["H_fro"], total["grad_fro"]])


def critical(*arguments, **options):
    return torch.tensor(curv.critical_batch(*arguments, curvature_examples=16, **options).simple.value)


def snr(model, batch, loss, **options):
    return torch.tensor(curv.rollout_snr(model, batch, "grpo", 4, **options)["grpo"][4]["snr"])


def scores(*arguments, **options):
    return flat(curv.example_scores(*arguments, samples=1, params="0.bias", **options))


def influence(model, batch, *loss, **options):
    return curv.influence(model, batch, *loss, query=batch, samples=1, params="0.bias", **options)


def comparison(model, batch, *loss, **options):
    found = curv.compare_gradients(model, {"once": batch, "twice": [batch, batch]}, *loss, **options)
    return torch.tensor([found.norm["once"].high, found.variance["twice"].value])


CALLS = {
    "per_example_grads": lambda *arguments, **options: flat(curv.per_example_grads(*arguments, **options)),
    "per_example_sq_norms": lambda *arguments, **options: flat(curv.per_example_sq_norms(*arguments, **options)),
    "gradient_variance": lambda *arguments, **options: flat(curv.gradient_variance(*arguments, **options)),
    "per_example_gram": curv.per_example_gram,
    "analyze": report,
    "critical_batch": critical,
    "hessian": partial(product, kind="hessian"),
    "ggn": product,
    "diag": partial(product, kind="diag"),
    "rollout_snr": snr,
    "example_scores": scores,
    "influence": influence,
    "compare_gradients": comparison,
}
SEEDED = ["analyze", "critical_batch", "ggn", "rollout_snr", "example_scores", "influence", "compare_gradients"]
EXAMPLES, LIMIT = 41, 2.5e6  # the whole batch needs several times that
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class Record(list):
    """Unlike a plain list on a module, curv does not roll it back."""


class Squeezing(nn.Sequential):
    """It fails on one example, and records the passes that it is given."""

    def __init__(self):
        super().__init__(nn.Linear(1, 16), nn.Tanh(), nn.AvgPool2d((500, 1)), nn.Linear(16, 3))
        self.sizes, self.autocasts = Record(), Record()

    def forward(self, x):
        self.sizes.append(len(x))
        self.autocasts.append(torch.is_autocast_enabled("cpu"))
        return super().forward(x).squeeze()


def problem(dtype=torch.float64):
    x = torch.randn(EXAMPLES, 1, 1) + torch.randn(EXAMPLES, 500, 1)
    return Squeezing().to(dtype), (x.to(dtype), (torch.arange(EXAMPLES) % 4 == 0).long()), nn.CrossEntropyLoss()


@every_call
@pytest.mark.parametrize("weight", [None, [1.0, 5.0, 1.0]], ids=["even", "uneven"])
def test_a_limit_splits_the_batch_and_changes_nothing(call, weight):
    model, batch, _ = problem()
    loss = nn.CrossEntropyLoss(weight and torch.tensor(weight).double())
    expected = call(model, batch, loss)
    model.sizes.clear()
    assert_close(call(model, batch, loss, memory_limit=LIMIT), expected, rtol=1e-6, atol=1e-12)
    assert 2 <= min(model.sizes) <= max(model.sizes) < EXAMPLES / 2


@every_call
def test_what_cannot_fit_is_refused_before_a_large_pass(call):
    model, batch, loss = problem()
    with pytest.raises(curv.CurvError, match="memory_limit"):
        call(model, batch, loss, memory_limit=3e5)
    assert max(model.sizes, default=0) <= 2


@pytest.mark.parametrize("name", [name for name in CALLS if name != "rollout_snr"])
def test_a_loss_that_normalises_over_the_batch_is_never_split(name):
    def loss(logits, y):
        advantages = 2 + y - y.double().mean()
        return (advantages * F.cross_entropy(logits, y, reduction="none")).mean()

    model, batch, _ = problem()
    with pytest.raises(curv.CurvError, match="does not let us split"):
        CALLS[name](model, batch, loss, memory_limit=LIMIT)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "rollout_snr"])
def test_a_training_step_is_split_too_and_gives_what_its_loss_gives(name):
    model, (x, y), loss = problem()
    expected = CALLS[name](model, (x, y), loss)
    model.sizes.clear()
    options = {"training_step": lambda batch: loss(model(batch["x"]), batch["y"]), "memory_limit": LIMIT}
    assert_close(CALLS[name](model, {"x": x, "y": y}, **options), expected, rtol=1e-6, atol=1e-12)
    assert 2 <= min(model.sizes) <= max(model.sizes) < EXAMPLES / 2


def test_no_mini_batch_has_one_example():
    model, batch, loss = problem()
    assert_close(snr(model, batch, loss, mini_batch_size=EXAMPLES - 1), snr(model, batch, loss))
    assert min(model.sizes) == 2


@every_call
def test_every_pass_has_the_callers_autocast(call):
    model, batch, loss = problem(torch.float32)
    with torch.autocast("cpu"):
        call(model, batch, loss, memory_limit=LIMIT / 2)
    assert max(model.sizes) < EXAMPLES and all(model.autocasts)


@every_call
@pytest.mark.parametrize("size", [2, 4], ids=["in the trial", "in the test of pieces"])
def test_running_out_of_memory_is_not_swallowed(call, size):
    def fail(module, args, output):
        if len(output) == size:
            raise torch.OutOfMemoryError

    model, batch, loss = problem()
    model.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        call(model, batch, loss, memory_limit=LIMIT)
    assert model.sizes[-1] == size and model.sizes.count(size) == 1


@pytest.mark.parametrize("name", SEEDED)
def test_seeds_may_be_negative_or_numpys(name):
    model, batch, loss = problem()
    options = {"ggn": {"samples": 1}, "rollout_snr": {"method": "sample", "samples": 4}}.get(name, {})
    call = partial(CALLS[name], model.insert(2, nn.Dropout(0.1)), batch, loss, **options)
    assert_close(call(seed=np.int64(-1)), call(seed=-1), rtol=0, atol=0)
    for seed in (None, 1.0):
        with pytest.raises(curv.CurvError, match="`seed` must be an integer"):
            call(seed=seed)


@every_call
@pytest.mark.parametrize("limit", [0, -1, "1e9", float("nan")])
def test_a_bad_limit_is_named(call, limit):
    with pytest.raises(curv.CurvError, match="memory_limit must be"):
        call(*problem(), memory_limit=limit)


@every_call
@pytest.mark.parametrize("limit", [math.inf, np.float32("inf"), 10**400], ids=["inf", "NumPy's", "huge"])
def test_an_infinite_limit_is_none(call, limit):
    arguments = problem()
    assert_close(call(*arguments, memory_limit=limit), call(*arguments))


def tune(model, batch, loss):
    return curv.tune(model, batch, loss, optimizer=torch.optim.SGD(model.parameters(), 0.1), steps=20)


@pytest.mark.parametrize("call", [*CALLS.values(), tune], ids=[*CALLS, "tune"])
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyError])
def test_a_signal_handlers_exception_reaches_the_caller_from_any_pass(call, kind, request):
    def handler(number, frame):
        raise kind("from the handler")

    def interrupt(*_):
        if next(passes) == chosen:
            signal.raise_signal(signal.SIGTERM)

    request.addfinalizer(partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler)))
    for chosen in range(24):
        model, passes = nn.Sequential(nn.Linear(2, 3)), itertools.count()
        model.register_forward_hook(interrupt)
        try:
            call(model, (torch.randn(12, 2), torch.arange(12) % 3), nn.CrossEntropyLoss())
        except kind as error:
            assert error.args == ("from the handler",)
        else:
            assert 0 < next(passes) <= chosen
            break
