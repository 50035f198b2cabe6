import contextlib
import math

import pytest
import ranks
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import curv


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2))


def data(update, rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * update + rank))


def backward(model, x):
    model(x).square().mean().backward()


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def expected(update):
    gradients = []
    for rank in range(2):
        model = network().double()
        backward(model, data(update, rank).double())
        gradients.append(flat_gradient(model))
    g = torch.stack(gradients)
    return pytest.approx((float(g.square().sum(1).mean()), float(g.mean(0).square().sum())), rel=1e-5)


def hooked(model, **options):
    model = DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    return model, curv.DDPGradientStatsHook(model)


def uneven_gradients(rank, divide):
    """Hooked and plain DDP's last gradients, when rank 1's data ends in the middle of an accumulation."""
    model, hook = hooked(network())
    gradients = []
    for each in (model, DistributedDataParallel(network())):
        with each.join(divide_by_initial_world_size=divide):
            for micro_batch in range(4 - rank):
                if micro_batch % 2 == 0:
                    each.zero_grad()
                with contextlib.nullcontext() if micro_batch % 2 else each.no_sync():
                    backward(each, data(micro_batch, rank))
        gradients.append(flat_gradient(each))
    return *gradients, hook.get_stats()


def cases(rank, world_size):
    model, hook = hooked(network())
    plain = DistributedDataParallel(network())
    out = {"before": hook.get_stats(), "updates": [], "same": []}
    for update in range(3):
        for each in (model, plain):
            each.zero_grad(set_to_none=update != 1)
            backward(each, data(update, rank))
        out["buckets"] = len(hook._small)
        out["updates"].append(hook.get_stats())
        out["same"].append(torch.equal(flat_gradient(model), flat_gradient(plain)))
    out["cleared"] = hook.get_stats()

    for update in (3, 4):
        torch.autograd.grad(model.module(data(0, rank)).sum(), list(model.parameters()))  # not an accumulation
        model.zero_grad()
        backward(model, data(update, rank))
    out["last"] = hook.get_stats() if rank == 0 else None

    for name, context in [("synced", contextlib.nullcontext), ("no_sync", model.no_sync)]:
        model.zero_grad()
        first, second = data(5, rank).chunk(2)
        with context():
            (model(first).square().mean() / 2).backward()
        (model(second).square().mean() / 2).backward()
        out[name] = ranks.caught(hook.get_stats) if name == "synced" else hook.get_stats()
    out["second hook"] = ranks.caught(lambda: curv.DDPGradientStatsHook(model))

    out["join"] = []
    with model.join():
        for update in range(2 - rank):
            model.zero_grad()
            backward(model, data(update, rank))
            out["join"].append(hook.get_stats())

    for divide in (True, False):
        out["uneven", divide] = uneven_gradients(rank, divide)

    half, hook = hooked(nn.Linear(2, 1, bias=False).half(), gradient_as_bucket_view=True)
    half(torch.full((1, 2), 40000.0 + 8000 * rank).half()).sum().backward()
    out["half"] = hook.get_stats(), half.module.weight.grad.tolist()

    sparse, hook = hooked(nn.Embedding(4, 1, sparse=True))
    sparse(torch.tensor([0, 0, 1 + rank])).sum().backward()
    out["sparse"] = hook.get_stats()
    return out


@pytest.fixture(scope="module")
def results():
    return ranks.run(cases)


def test_each_update_matches_autograd_over_several_buckets(results):
    assert results[0]["buckets"] > 1
    assert results[0]["updates"] == results[1]["updates"] == [expected(update) for update in range(3)]
    assert {type(value) for value in results[0]["updates"][0]} == {float}


def test_gradients_are_plain_ddps(results):
    assert results[0]["same"] == results[1]["same"] == [True] * 3


def test_no_update_gives_nan(results):
    assert all(map(math.isnan, results[0]["before"] + results[0]["cleared"]))


def test_one_rank_may_ask_alone_and_gets_the_last_update(results):
    assert results[0]["last"] == expected(4)


def test_accumulation_needs_no_sync(results):
    for result in results:
        assert result["no_sync"] == expected(5)
        assert "no_sync" in str(result["synced"])


def test_a_rank_that_has_joined_is_not_counted_as_a_zero_gradient(results):
    full, partial = results[0]["join"]
    assert full == expected(0)
    assert all(map(math.isnan, partial))


@pytest.mark.parametrize("divide", [True, False])
def test_gradients_under_join_are_plain_ddps(results, divide):
    with_hook, plain, stats = results[0]["uneven", divide]
    alone = network()
    for micro_batch in (2, 3):
        backward(alone, data(micro_batch, 0))
    assert torch.equal(with_hook, plain)
    torch.testing.assert_close(with_hook, flat_gradient(alone) / (2 if divide else 1))
    assert all(map(math.isnan, stats))


def test_half_precision_does_not_overflow(results):
    assert results[0]["half"] == (pytest.approx((40000**2 + 48000**2, 2 * 44000**2)), [[44000, 44000]])


def test_sparse_gradients(results):
    assert results[0]["sparse"] == (5, 4.5)


def test_models_that_cannot_take_the_hook_are_refused(results):
    assert isinstance(results[0]["second hook"], curv.CurvError)
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        curv.DDPGradientStatsHook(network())
