"""Every entry point leaves the user's tensors as found, wherever they are kept and however they are changed."""

import copy
import itertools
from collections import Counter, OrderedDict, deque
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import curv
from curv._tune import entry

assert_same = partial(assert_close, rtol=0, atol=0)


def tune(model, batch, loss=None, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    return curv.tune(model, batch, loss, optimizer=optimizer, batch_size=16, steps=20, sizes=[16], **options)


def product(*arguments, **options):
    operator = curv.curvature(*arguments, kind="hessian", **options)
    return operator @ torch.linspace(-1, 1, operator.shape[0])


CALLS = [curv.per_example_grads, curv.analyze, curv.critical_batch, product, tune]
every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)


@pytest.fixture(autouse=True)
def _steps_take_equally_long(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)


@pytest.fixture(params=["copied", "watched"])
def _at_any_size(request, monkeypatch):
    """`tune` copies a small state at once, and watches a large one for writes."""
    if request.param == "watched":
        monkeypatch.setattr(entry, "_ALWAYS_COPIED", 0)


def network(last=nn.Linear):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), last(4, 1))


def data():
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(1))
    return x, x.sum(1, True).sin()


def state_of(*modules):
    """The tensors themselves, their memory, their values and their gradients."""
    tensors = [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]
    return [(id(t), t.data_ptr(), t.detach().clone(), copy.deepcopy(t.grad)) for t in tensors]


class Assigning(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class WritingOut(nn.Linear):
    def forward(self, x):
        torch.clamp(self.weight.data, -0.2, 0.2, out=self.weight.data)
        return super().forward(x)


@every_call
@pytest.mark.parametrize("layer", [Assigning, Clamping, WritingOut])
def test_a_layer_that_constrains_its_weight(call, layer):
    model = network(layer)
    before = state_of(model)
    call(model, data(), F.mse_loss)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("call", [curv.per_example_grads, product])
@pytest.mark.parametrize("layer", [Assigning, Clamping])
def test_results_are_those_at_the_constrained_weight(call, layer):
    plain = network()
    plain[2].weight.data.clamp_(-0.2, 0.2)
    assert_close(call(network(layer), data(), F.mse_loss), call(plain, data(), F.mse_loss))


class ActNorm(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.shift, self.how = nn.Parameter(torch.zeros(4)), how
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            mean = x.detach().mean(0)
            if self.how == "copy":
                self.shift.data.copy_(mean)
            else:
                self.shift.data = mean
            self.ready.fill_(True)
        return x - self.shift


@every_call
@pytest.mark.parametrize("how", ["copy", "assign"])
def test_a_first_pass_that_sets_a_parameter_from_the_data(call, how):
    model = network().insert(1, ActNorm(how))
    before = state_of(model)
    with pytest.raises(curv.CurvError, match="interact") if call in CALLS[:2] else nullcontext():
        call(model, data(), F.mse_loss)
    assert_same(state_of(model), before)


def test_a_parameter_that_a_pass_replaces_or_adds():
    def replace(layer, args):
        layer.bias, layer.extra = nn.Parameter(torch.ones(4), False), nn.Parameter(torch.ones(1))

    model = network()
    model[0].register_forward_pre_hook(replace)
    before = state_of(model)
    curv.per_example_grads(model, data(), F.mse_loss, params="2")
    assert_same(state_of(model), before)


TEACHER = None


def follow(student):
    with torch.no_grad():
        torch._foreach_lerp_(list(TEACHER[0].parameters()), list(student[0].parameters()), 0.1)


@every_call
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.usefixtures("_at_any_size")
def test_a_moving_average_teacher(call, inside, monkeypatch):
    def step(batch):
        follow(student)
        return F.mse_loss(student(batch[0]), batch[1] + teacher[2](teacher[0](batch[0])))

    student, teacher = network(), network().requires_grad_(False)
    teacher[0].weight.mul_(2)
    teacher[2].requires_grad_(not inside)  # no optimizer would clear its gradient
    monkeypatch.setitem(globals(), "TEACHER", teacher)
    before = state_of(student, teacher)
    call(nn.ModuleList([student, teacher]) if inside else student, data(), training_step=step)
    assert_same(state_of(student, teacher), before)


@every_call
def test_a_loss_with_state_of_its_own(call):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.statistics, self.calls = nn.BatchNorm1d(1, affine=False), 0

        def forward(self, output, y):
            self.calls += 1
            self.statistics(torch.cat([y, y]))
            return F.mse_loss(output, y)

    loss = Tracking()
    before = state_of(loss)
    call(network(), data(), loss)
    assert_same((state_of(loss), loss.calls), (before, 0))


class Average:
    def __init__(self, model):
        self.model, self.updates = model, 0
        self.shadow = [parameter.detach().clone() for parameter in model.parameters()]

    def update(self, *_):
        self.updates += 1
        self.shadow = [
            old.lerp(new.detach(), 0.1) for old, new in zip(self.shadow, self.model.parameters(), strict=True)
        ]


@pytest.mark.usefixtures("_at_any_size")
def test_averages_that_an_optimizers_hooks_update():
    def by_name(*_):
        for name, parameter in model.named_parameters():
            assigned[name] = 0.9 * assigned[name] + 0.1 * parameter.detach()
            begun.setdefault(name, parameter.detach().clone()).lerp_(parameter.detach(), 0.1)

    model = network()
    averaged, own = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()), Average(model)
    assigned, begun, rates = copy.deepcopy(model.state_dict()), {}, []
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for hook in (lambda *_: averaged.update_parameters(model), own.update, by_name, lambda *_: rates.append(1)):
        optimizer.register_step_post_hook(hook)
    before = state_of(model, averaged), copy.deepcopy((own.shadow, own.updates, assigned, begun))
    tune(model, data(), F.mse_loss, optimizer)
    assert_same((state_of(model, averaged), (own.shadow, own.updates, assigned, begun)), before)
    assert rates


def test_averages_in_numpy_lists_and_slots_and_their_counters():
    class Shadow:
        __slots__ = ("bias", "updates")

    def update(*_):
        nonlocal steps
        steps, counts["steps"], shadow.updates = steps + 1, counts["steps"] + 1, shadow.updates + 1
        shadow.bias.lerp_(model[0].bias.detach(), 0.1)
        flat[:] = 0.9 * flat + 0.1 * nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        by_name["bias"] = by_name["bias"] + model[0].bias.detach().numpy()
        for kept in (latest, every):
            kept.append(copy.deepcopy(model.state_dict()))

    def state():
        return copy.deepcopy((steps, counts, shadow.updates, shadow.bias, flat, by_name, list(latest), every, summed))

    model, shadow, steps, counts = network(), Shadow(), 7, {"steps": 7}
    shadow.bias, shadow.updates, summed = torch.zeros(4), 7, torch.zeros(4)
    flat, by_name, latest, every = np.zeros(21), {"bias": np.zeros(4)}, deque([model.state_dict()], 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(update)
    model[0].bias.register_hook(lambda gradient: summed.add_(gradient) * 0 + gradient)
    before = state()
    tune(model, data(), F.mse_loss, optimizer)
    assert_same(state(), before)


@every_call
def test_a_step_that_counts_clears_the_gradients_and_freezes_a_layer(call):
    def step(batch):
        nonlocal steps
        steps += 1
        model.zero_grad(set_to_none=False)
        teacher.requires_grad_(False)
        model.seen.add(1), model.by_size.update(a=1), model.cache.update(a=1)
        np.add(centre, 1, out=centre)
        return F.mse_loss(model(batch[0]), batch[1] + teacher(batch[0]))

    model, teacher, steps, centre = network(), network(), 7, np.zeros(4)
    model.seen, model.by_size, model.cache = set(), Counter(), OrderedDict()
    F.mse_loss(model(data()[0]), data()[1]).backward()
    before = state_of(model, teacher)
    call(model, data(), training_step=step)
    assert_same(state_of(model, teacher), before)
    assert steps == 7 and not (centre.any() or model.seen or model.by_size or model.cache)
    assert all(parameter.requires_grad for parameter in teacher.parameters())


@pytest.mark.parametrize("name", ["optimizer", "base_optimizer"])
def test_a_wrapper_is_tuned_with_its_own_update_and_the_inner_optimizer_is_restored(name):
    class Twice(torch.optim.Optimizer):
        """Like Lookahead and SAM, it shares its groups with the optimizer inside it."""

        def __init__(self, inner):
            vars(self).update({name: inner}, param_groups=inner.param_groups, state={}, defaults={})

        def step(self):
            getattr(self, name).step(), getattr(self, name).step()

    def curves(optimizer, factor):
        result = tune(model, data(), F.mse_loss, optimizer)
        return {
            b.learning_rate * factor: b.losses[-1] for b in result.branches if b.batch_size == 16 and not b.diverged
        }

    model = network()
    inner = torch.optim.SGD(model.parameters(), 1 / 32)
    wrapped, plain = curves(Twice(inner), 2), curves(torch.optim.SGD(model.parameters(), 1 / 16), 1)
    assert wrapped == pytest.approx(plain, rel=1e-3) and inner.param_groups[0]["lr"] == 1 / 32


def test_an_optimizer_that_assigns_to_data_gets_the_advice_of_one_that_does_not():
    class AssigningSGD(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.data = parameter.data.add(parameter.grad, alpha=-group["lr"])

    model = network()
    before = state_of(model)
    result = tune(model, data(), F.mse_loss, AssigningSGD(model.parameters(), 0.1))
    assert_same(state_of(model), before)
    assert result.branches == tune(model, data(), F.mse_loss).branches


@pytest.mark.usefixtures("_at_any_size")
def test_each_branch_starts_from_the_teacher_as_found():
    def curves(rate):
        def step(batch):
            with torch.no_grad():
                teacher.lerp_(model[2].bias / 10, 0.1)
            return F.mse_loss(model(batch[0]), batch[1] + teacher)

        model, teacher = network(), torch.zeros(1)
        result = tune(model, data(), optimizer=torch.optim.SGD(model.parameters(), rate), training_step=step)
        return {branch.learning_rate: branch.losses for branch in result.branches if branch.batch_size == 16}

    from_below, from_above = curves(1 / 32), curves(2)
    common = from_below.keys() & from_above.keys()
    assert common and all(from_below[rate] == from_above[rate] for rate in common)


def test_the_place_of_a_loader_that_the_step_can_reach_is_not_rewound():
    class Run:
        def __init__(self):
            self.model, self.place = network(), 0

        def batches(self):
            while self.place < 20:
                self.place += 5
                yield tuple(part[self.place - 5 : self.place] for part in data())

        def step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1])

    run = Run()
    assert curv.analyze(run.model, itertools.islice(run.batches(), 9), training_step=run.step).examples == 20


def test_the_order_of_a_loader_that_the_step_can_reach_is_not_rewound():
    def batches():
        np.random.default_rng(0).shuffle(order)
        for start in range(0, 20, 2):
            read.extend(order[start : start + 2])
            yield tuple(part[order[start : start + 2].copy()] for part in data())

    def step(batch):
        return F.mse_loss(model(batch[0]), batch[1]) * len(order)

    model, order, read = network(), np.arange(20), []
    curv.critical_batch(model, batches(), training_step=step, curvature_examples=0)
    assert sorted(read) == list(range(20))


@pytest.mark.parametrize("call", CALLS[:-1])
def test_a_graph_that_the_user_holds_still_gives_its_gradient(call):
    model, (x, y) = network(), data()
    expected = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    loss = F.mse_loss(model(x), y)
    call(model, (x, y), F.mse_loss)
    assert_same(torch.autograd.grad(loss, list(model.parameters())), expected)
