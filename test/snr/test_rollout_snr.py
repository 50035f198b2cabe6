import copy
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import curv

ADVANTAGES = {
    "rloo": lambda r, m: r - m,
    "grpo": lambda r, m: (r - m) / ((m * (1 - m)).sqrt() + 1e-6),
    "maxrl": lambda r, m: (r - m) / (m + 1e-6),
    "reinforce": lambda r, m: r,
    "lopsided": lambda r, m: r * m - 0.3 * (1 - r),
}
NAMES = ["rloo", "grpo", "maxrl"]
ESTIMATORS = ADVANTAGES | {name: name for name in NAMES}


def problem(size=7, classes=4):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, classes)).double()
    return model, (3 * torch.randn(size, 3).double(), torch.randint(classes, (size,)))


def scores(model, x):
    """Probabilities (B, c) and the gradients (B, c, P) of their logarithms, by plain autograd."""
    log_p = model(x).log_softmax(1)
    rows = [torch.autograd.grad(one, list(model.parameters()), retain_graph=True) for one in log_p.flatten()]
    return log_p.detach().exp(), torch.stack([nn.utils.parameters_to_vector(r) for r in rows]).view(*log_p.shape, -1)


def gradients_of(labels, target, score, advantage):
    """One example's gradient for each row of drawn labels."""
    reward = (labels == target).double()
    return -(advantage(reward, reward.mean(1, keepdim=True))[..., None] * score[labels]).mean(1)


def enumerated(model, batch, advantage, n):
    mean, var = 0, 0
    for p, score, target in zip(*scores(model, batch[0]), batch[1], strict=True):
        labels = torch.tensor(list(itertools.product(range(len(p)), repeat=n)))
        gradients, chances = gradients_of(labels, target, score, advantage) / len(batch[1]), p[labels].prod(1)
        mean = mean + chances @ gradients
        var += float(chances @ (gradients - chances @ gradients).square().sum(1))
    return {"snr": float(mean @ mean) / var, "mean": float(mean @ mean), "var": var}


@given(st.integers(1, 7), st.integers(2, 4), st.integers(2, 5), st.integers(1, 8))
def test_closed_form_equals_full_enumeration(size, classes, n, mini_batch_size):
    model, batch = problem(size, classes)
    curves = curv.rollout_snr(model, batch, ESTIMATORS, [n], mini_batch_size=mini_batch_size)
    for name, advantage in ADVANTAGES.items():
        assert curves[name][n] == pytest.approx(enumerated(model, batch, advantage, n), rel=1e-9, abs=0)


def test_a_float32_convolutional_policy_equals_full_enumeration():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.Flatten(), nn.Linear(12, 3))
    x, y = torch.randn(5, 2, 4, 4), torch.randint(3, (5,))
    expected = enumerated(copy.deepcopy(model.eval()).double(), (x.double(), y), ADVANTAGES["grpo"], 4)
    point = curv.rollout_snr(model, (x, y), "grpo", 4, mini_batch_size=2)["grpo"][4]
    assert point == pytest.approx(expected, rel=1e-5)


def test_closed_form_equals_drawing_every_rollout():
    (model, batch), n = problem(size=4), 24
    curves = curv.rollout_snr(model, batch, NAMES, [n])
    examples = list(zip(*scores(model, batch[0]), batch[1], strict=True))
    draws = [torch.multinomial(p.expand(20_000, -1), n, replacement=True) for p, _, _ in examples]
    for name in NAMES:
        gradients = sum(
            gradients_of(labels, target, torch.eye(4).double(), ADVANTAGES[name]) @ score / 4
            for labels, (_, score, target) in zip(draws, examples, strict=True)
        )
        mean, var = float(gradients.mean(0).square().sum()), float(gradients.var(0).sum())
        assert curves[name][n] == pytest.approx({"snr": mean / var, "mean": mean, "var": var}, rel=0.03)


@pytest.mark.parametrize(("name", "n"), list(zip(ESTIMATORS, [2, 2**26, 2, 2**26, 2], strict=True)))
def test_sampling_agrees_with_the_closed_form(name, n):
    model, (x, y) = problem()
    model, batch, estimator = model.float(), (x.float(), y), {name: ESTIMATORS[name]}
    exact = curv.rollout_snr(model, batch, estimator, n)[name][n]
    point = curv.rollout_snr(model, batch, estimator, n, method="sample", samples=300)[name][n]
    assert abs(point["snr"] - exact["snr"]) < point["high"] - point["low"] < point["snr"]
    assert point["var"] == pytest.approx(exact["var"], rel=0.2)


def test_the_loss_has_the_gradient_that_the_closed_form_describes():
    (model, (x, y)), copies = problem(), 2000
    logits = model(x)
    repeated = logits.repeat(copies, 1)  # each copy of the batch draws its own rollouts
    loss = curv.policy_gradient_loss(repeated, y.repeat(copies), estimator="grpo", rollouts=8)
    cotangents = torch.autograd.grad(copies * loss, repeated)[0].view(copies, *logits.shape)
    parts = torch.autograd.grad(logits, list(model.parameters()), cotangents, is_grads_batched=True)
    gradients = torch.cat([part.flatten(1) for part in parts], 1)
    expected = curv.rollout_snr(model, (x, y), "grpo", 8)["grpo"][8]
    assert curv.gradient_snr(gradients, unbiased=True) == pytest.approx(tuple(expected.values()), rel=0.07)


def test_many_rollouts_reach_the_limit():
    model, (x, y) = problem()
    p, score = scores(model, x)
    right, n = p[range(7), y], 2**26
    curves = curv.rollout_snr(model, (x, y), NAMES, [n // 4, n])
    for name in NAMES:
        mean = (right * (ADVANTAGES[name](1, right) - ADVANTAGES[name](0, right))) @ score[range(7), y] / 7
        assert curves[name][n]["mean"] == pytest.approx(float(mean @ mean), rel=1e-5)
        assert curves[name][n]["snr"] == pytest.approx(4 * curves[name][n // 4]["snr"], rel=1e-4)


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_one_rollout_has_no_gradient(method):
    with pytest.warns(RuntimeWarning, match="always zero"):
        curves = curv.rollout_snr(*problem(), NAMES, 1, method=method)
    for name in NAMES:
        assert math.isnan(curves[name][1]["snr"])
        assert curves[name][1]["mean"] == curves[name][1]["var"] == 0


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_examples_that_are_always_right_or_wrong_only_dilute(method):
    model = nn.Linear(3, 3).double()
    nn.init.eye_(model.weight)
    x, y = torch.randn(6, 3).double(), torch.tensor([0, 1, 2, 0, 0, 1])
    x[4:, 0] = 5000
    whole, part = (curv.rollout_snr(model, (x[:b], y[:b]), NAMES, [4, 2**26]) for b in (6, 4))
    for name, n in itertools.product(NAMES, [4, 2**26]):
        assert whole[name][n]["snr"] == pytest.approx(part[name][n]["snr"])
        assert whole[name][n]["var"] == pytest.approx(part[name][n]["var"] * (4 / 6) ** 2, rel=1e-6, abs=0)
    with pytest.warns(RuntimeWarning, match="always zero"):
        point = curv.rollout_snr(model, (x[4:], y[4:]), "maxrl", 2**26, method=method)["maxrl"][2**26]
    assert point["mean"] == point["var"] == 0


def test_a_tiny_gradient_does_not_underflow_in_float32():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    x, y = torch.tensor([[0.0, 70.0, 69.0], [71.0, 0.0, 70.0]]), torch.tensor([0, 1])
    expected = enumerated(copy.deepcopy(model).double(), (x.double(), y), ADVANTAGES["rloo"], 3)
    assert curv.rollout_snr(model, (x, y), "rloo", 3)["rloo"][3] == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("options", [{}, {"probes": 2}, {"method": "sample", "samples": 8}])
def test_the_cut_into_mini_batches_changes_nothing(options):
    model, batch = problem()
    whole = curv.rollout_snr(model, batch, NAMES, [4, 64], **options)
    cut = curv.rollout_snr(model, batch, "grpo", 64, mini_batch_size=3, **options)
    assert cut["grpo"][64] == pytest.approx(whole["grpo"][64], rel=1e-9)


def test_a_trace_from_probes_has_an_interval_that_covers_the_exact_value():
    model, batch = problem(size=12, classes=40)
    exact = curv.rollout_snr(model, batch, "grpo", 64, probes=40)["grpo"][64]
    points = [curv.rollout_snr(model, batch, "grpo", 64, seed=seed, check=False)["grpo"][64] for seed in range(100)]
    assert set(exact) == {"snr", "mean", "var"}
    assert points[0]["mean"] == pytest.approx(exact["mean"])
    assert sum(point["var"] for point in points) / 100 == pytest.approx(exact["var"], rel=0.01)
    assert sum(point["low"] < exact["snr"] < point["high"] for point in points) >= 90
    assert all(point["high"] < 1.5 * point["low"] for point in points)


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_a_function_of_the_mean_reward_is_the_denominator(method):
    own = {"rloo": lambda m: 1, "grpo": lambda m, eps=1e-6: (m * (1 - m)).sqrt() + eps, "maxrl": lambda m: m.add_(1e-6)}
    (model, batch), options = problem(), {"method": method, "samples": 4, "seed": np.int64(1)}
    found, expected = (curv.rollout_snr(model, batch, which, 8, **options) for which in (own, NAMES))
    for name in NAMES:
        assert found[name][8] == pytest.approx(expected[name][8], rel=1e-9, abs=0)


def test_keys_are_the_names_passed():
    def halved(reward, mean_reward):
        return (reward - mean_reward) / 2

    names = ["rloo", "reinforce_with_baseline", "maxrl", "reinforce_with_p_normalization"]
    curves = curv.rollout_snr(*problem(), [*names, halved], torch.tensor([8, 2]))
    assert list(curves) == [*names, "halved"]
    assert list(curves["halved"]) == [8, 2]
    for name, alias in (names[:2], names[2:]):
        assert curves[alias][8] == pytest.approx(curves[name][8])
    assert curves["halved"][8]["snr"] == pytest.approx(curves["rloo"][8]["snr"])


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_params_split_the_totals_and_the_model_is_left_as_found(method):
    model, batch = problem()
    model.insert(2, nn.Dropout(0.3))
    state = torch.get_rng_state()
    whole, first, last = (
        curv.rollout_snr(model, batch, "grpo", 8, method=method, params=params, mini_batch_size=4)["grpo"][8]
        for params in (None, "0.*", "3.*")
    )
    for key in ("mean", "var"):
        assert whole[key] == pytest.approx(first[key] + last[key])
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_a_memory_limit_lowers_the_mini_batch_size(method):
    model = nn.Sequential(nn.Conv1d(1, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3))
    batch, sizes = (torch.randn(40, 1, 1000), torch.randint(3, (40,))), []
    options = {"method": method, "samples": 4, "check": False}
    expected = curv.rollout_snr(model, batch, "grpo", 4, **options)["grpo"][4]
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    point = curv.rollout_snr(model, batch, "grpo", 4, memory_limit=2_000_000, **options)["grpo"][4]
    assert 1 < max(sizes) < 40
    assert point == pytest.approx(expected, rel=1e-3)
    with pytest.raises(curv.CurvError, match="memory_limit"):
        curv.rollout_snr(model, batch, "grpo", 4, memory_limit=1000, **options)


def test_a_memory_limit_splits_the_points_over_several_passes():
    model = nn.Sequential(nn.Linear(100, 100), nn.Dropout(0.2), nn.Tanh(), nn.Linear(100, 3)).double()
    batch, passes = (torch.randn(30, 100).double(), torch.randint(3, (30,))), []
    expected = curv.rollout_snr(model, batch, NAMES, range(2, 10))
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    curves = curv.rollout_snr(model, batch, NAMES, range(2, 10), memory_limit=2e6, check=False)
    assert passes.count(30) > 1
    for name, n in itertools.product(NAMES, range(2, 10)):
        assert curves[name][n] == pytest.approx(expected[name][n], rel=1e-9)


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_batch_norm_in_training_is_refused(method):
    model, batch = problem()
    model.insert(1, nn.BatchNorm1d(5).double())
    with pytest.raises(curv.CurvError, match="eval"):
        curv.rollout_snr(model, batch, "grpo", 4, method=method)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"estimators": "ppo"}, "Unknown estimator 'ppo'"),
        ({"estimators": []}, "at least one"),
        ({"estimators": [lambda r, m: r, lambda r, m: m]}, "two estimators"),
        ({"estimators": lambda r, m: (r - m) / (math.sqrt(m) + 1)}, "elementwise function of tensors"),
        ({"estimators": lambda r, m: r - r.mean()}, "reduces over"),
        ({"estimators": lambda rewards: rewards - rewards.mean()}, "elementwise"),
        ({"estimators": lambda r, m: (r - m) / (r.std() + 1e-6)}, "reduces over"),
        ({"seed": None}, "seed"),
        ({"batch": [(torch.ones(2, 3).double(), torch.ones(2).long())] * 2}, "one batch"),
        ({"estimators": lambda r, m: (r - m) / m}, "not finite at a mean reward of 0"),
        ({"rollouts": [0]}, "integer from 1"),
        ({"rollouts": 2.5}, "integer from 1"),
        ({"method": "mc"}, "method"),
        ({"samples": 2}, "samples"),
        ({"probes": 1}, "probes"),
        ({"mini_batch_size": 0}, "mini_batch_size"),
        ({"batch": (torch.ones(2, 3).double(), torch.tensor([0, -100]))}, "from -100 to 0"),
        ({"batch": (torch.ones(2, 3).double(), torch.ones(2))}, "integers"),
        ({"batch": (torch.ones(2, 5, 3).double(), torch.ones(2, 5).long())}, "gradient_snr"),
        ({"batch": (torch.full((2, 3), math.nan).double(), torch.ones(2).long())}, "not finite"),
    ],
)
def test_bad_input(change, message):
    model, batch = problem()
    with pytest.raises(curv.CurvError, match=message):
        curv.rollout_snr(model, **{"batch": batch, "estimators": "grpo", "rollouts": 4} | change)


def test_the_loss_follows_its_generator_and_allows_masked_classes():
    logits = torch.tensor([[0.0, 1.0, -math.inf]] * 9, dtype=torch.bfloat16, requires_grad=True)
    y = torch.zeros(9, dtype=torch.int32)
    first, same, other = (
        curv.policy_gradient_loss(
            output, y, estimator="grpo", rollouts=50, generator=torch.Generator().manual_seed(seed)
        )
        for output, seed in ((logits, 1), (SimpleNamespace(logits=logits), 1), (logits, 2))
    )
    assert first == same != other
    first.backward()
    assert logits.grad.sign().tolist() == [[-1, 1, 0]] * 9


def test_training_with_the_loss_learns():
    model, x = nn.Linear(4, 4), torch.randn(200, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(60):
        curv.policy_gradient_loss(model(x), x.argmax(1), estimator="maxrl", rollouts=8).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (model(x).argmax(1) == x.argmax(1)).float().mean() > 0.9
