"""The Monitor under DDP and FSDP2, against one process on the same examples."""

import contextlib
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
import torch.nn.functional as F
from monitored import LanguageModel, examples, gradients, logged, noise_scale, sequences
from stock_models import STOCK, train_stock
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import curv


def sharded(model, mesh_shape=(2,), **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("copies", "shards")[-len(mesh_shape) :])
    fully_shard(model.block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@contextlib.contextmanager
def deferred(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def train(model, parts, batch=None, early=contextlib.nullcontext, given=None, adam=False, **options):
    """Three steps on the examples in `parts`, with clipping, and evaluation in between."""
    x, y = batch or sequences()
    optimizer = (torch.optim.Adam if adam else torch.optim.SGD)(model.parameters(), lr=1e-2 * adam)
    with curv.Monitor(given or model, optimizer=optimizer, **options) as monitor:
        for _ in range(3):
            for part in parts:
                with contextlib.nullcontext() if part is parts[-1] else early():
                    (F.cross_entropy(model(x[part]), y[part]) * len(part)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9 if adam else 0.01)
            monitor.step()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model.eval()(x)
            model.train()
    return monitor.noise_scale, monitor.covered_share, monitor.skipped_steps


def exchange(sent):
    received, work = torch.empty_like(sent), dist.isend(sent.detach().contiguous(), 1 - dist.get_rank())
    dist.recv(received, 1 - dist.get_rank())
    work.wait()
    return received


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return exchange(x)

    @staticmethod
    def backward(ctx, gradient):
        return exchange(gradient)


class Ring(nn.Module):
    def forward(self, x):
        return x + Exchange.apply(x)


class Gathering(nn.Module):
    """Native code runs its collective."""

    def forward(self, x):
        return functional_collectives.all_gather_tensor_autograd(x, 0, dist.group.WORLD).view(2, *x.shape).mean(0)


class HookedRing(nn.Module):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient + exchange(gradient))
        return x


def summing(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def with_leftover_gradient(model, part):
    x, y = sequences()
    F.cross_entropy(model(x), y).backward()
    with curv.Monitor(model) as monitor:
        F.cross_entropy(model(x[part]), y[part]).backward()
        monitor.step()
    return [monitor.noise_scale]


def stock_under_ddp(name):
    torch.manual_seed(0)
    model = DistributedDataParallel(STOCK[name]())
    torch.manual_seed(dist.get_rank())
    monitor = train_stock(model, name, torch.bfloat16)
    return monitor.skipped_steps, monitor.covered_share, monitor.sharpness > 0


def cases(rank, world_size, folder):
    warnings.simplefilter("ignore")
    half = list(range(4 * rank, 4 * rank + 4))
    pairs = [half[:2], half[2:]]
    uneven = [[[0, 1], [2, 3, 4]], [[5], [6, 7]]][rank]

    def ddp(model=None, **options):
        return DistributedDataParallel(model or LanguageModel(), **options)

    out = {"ddp": train(ddp(), [half], logdir=Path(folder, str(rank)))}
    out["ddp, always averaging"] = train(ddp(gradient_as_bucket_view=True), uneven)
    out["ddp, no_sync"] = train(model := ddp(), uneven, early=model.no_sync)
    out["ddp, inner module"] = train(model := ddp(), uneven, given=model.module)
    out["ddp, probe"] = train(ddp(), [half], probe=(sequences(), F.cross_entropy))
    if ranks.CAN_SHARD:
        out["fsdp"] = train(sharded(LanguageModel()), [half])
        out["fsdp, accumulating"] = train(sharded(LanguageModel(False)), pairs)
        out["fsdp, reentrant"] = train(sharded(LanguageModel(True)), pairs)
        out["fsdp, uneven"] = train(sharded(LanguageModel()), uneven)
        out["fsdp, deferred"] = train(model := sharded(LanguageModel()), pairs, early=lambda: deferred(model))
        out["fsdp, replicated"] = train(sharded(LanguageModel(), (2, 1)), [half])
        out["fsdp, leftover"] = with_leftover_gradient(sharded(LanguageModel()), half)
        out["adam", "fsdp"] = train(sharded(LanguageModel()), [[index] for index in half], adam=True)
    out["adam", "ddp"] = train(ddp(), [half], adam=True)
    out["batch norm"] = train(ddp(normalised()), [list(range(8 * rank, 8 * rank + 8))], examples(16))
    out["static graph"] = train(ddp(static_graph=True), [half], window=2, sharpness_every=1)
    for mixer in Ring, HookedRing, Gathering:
        out[mixer.__name__] = train(ddp(nn.Sequential(nn.Linear(5, 3), mixer())), [half], examples(), sharpness_every=1)
    (model := ddp()).register_comm_hook(None, summing)
    out["ddp, summing"] = train(model, [half])
    out["stock"] = {name: stock_under_ddp(name) for name in STOCK}
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        train(ddp(), [half])
    groups = {call.kwargs["group"] for call in gather.call_args_list}
    out["groups"] = [(group is dist.group.WORLD, dist.get_backend(group)) for group in groups]
    out["unwrapped"] = train(LanguageModel(), [half])
    out["alone"] = train(LanguageModel(), [half], distributed=False)
    out["alone under ddp"] = ranks.caught(lambda: curv.Monitor(ddp(), distributed=False))
    x, y = examples()
    out["overflow"] = train(ddp(nn.Linear(5, 3)), [half], (x * [1, torch.inf][rank], y))
    return out


def if_sharding_works(case):
    return pytest.param(case, marks=pytest.mark.skipif(not ranks.CAN_SHARD, reason="this torch has no FSDP2 on CPUs"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def results(folder):
    return ranks.run(cases, str(folder))


@pytest.mark.parametrize("case", ["ddp", "ddp, always averaging", "ddp, no_sync", "ddp, inner module", "ddp, probe"])
def test_every_rank_gets_the_single_process_answer(results, case):
    size, share, skipped = results[0][case]
    assert results[1][case] == results[0][case]
    assert size.value == pytest.approx(noise_scale(gradients(LanguageModel(), sequences())), rel=1e-4)
    assert (share, skipped) == (1, 0)


@pytest.mark.parametrize("wrapper", ["ddp", if_sharding_works("fsdp")])
def test_adams_coordinates(results, wrapper):
    alone = train(LanguageModel(), [list(range(8))], adam=True)[0]
    assert results[0]["adam", wrapper][0].value == pytest.approx(alone.value, rel=1e-4)


@pytest.mark.skipif(not ranks.CAN_SHARD, reason="this torch has no FSDP2 on CPUs")
@pytest.mark.parametrize(
    ("case", "size"),
    [("fsdp", 4), ("fsdp, replicated", 4), ("fsdp, accumulating", 2), ("fsdp, deferred", 2), ("fsdp, reentrant", 2)],
)
def test_sharded_parameters_go_by_ranks_and_micro_batches(results, case, size):
    expected = noise_scale(gradients(LanguageModel(), sequences(), size=size), size=size)
    assert results[1][case] == results[0][case]
    assert (results[0][case][0].value, *results[0][case][1:]) == (pytest.approx(expected, rel=1e-4), 1, 0)
    assert "of one size" in results[0]["fsdp, uneven"][0].reason


def test_a_static_graph_is_rerun_only_once_ddp_has_recorded_it(results):
    expected = noise_scale(gradients(LanguageModel(), sequences()))
    assert results[0]["static graph"][0].value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mixer", ["Ring", "HookedRing", "Gathering"])
def test_ranks_whose_backward_passes_exchange_gradients_are_not_compared(results, mixer):
    assert "exchanges gradients between the ranks" in results[0][mixer][0].reason


@pytest.mark.parametrize("case", ["ddp, summing", if_sharding_works("fsdp, leftover")])
def test_a_gradient_that_is_not_the_ranks_mean_gives_no_figure(results, case):
    assert all("not the ranks' mean" in result[case][0].reason for result in results)


def test_stock_models_are_measured_under_ddp_and_autocast(results):
    assert results[0]["stock"] == dict.fromkeys(STOCK, (0, 1, True))


def test_objects_are_gathered_over_one_gloo_group_of_curvs_own(results):
    assert results[0]["groups"] == [(False, "gloo")]


def test_ranks_stand_in_for_examples_that_interact(results):
    expected = noise_scale(gradients(normalised(), examples(16), size=8), size=8)
    assert results[1]["batch norm"][0].value == pytest.approx(expected, rel=1e-4)


def test_rank_0_alone_writes(results, folder):
    assert logged(folder / "0", "total/noise_scale")[2] == results[0]["ddp"][0].value
    assert not (folder / "1").exists()


def test_ranks_that_do_not_share_gradients_are_measured_alone_or_not_at_all(results):
    assert "distributed=False" in results[0]["unwrapped"][0].reason
    expected = noise_scale(gradients(LanguageModel(), [part[4:] for part in sequences()]))
    assert results[1]["alone"][0].value == pytest.approx(expected, rel=1e-4)
    assert isinstance(results[0]["alone under ddp"], curv.CurvError)


def test_an_overflow_on_one_rank_is_skipped_on_all(results):
    assert [result["overflow"][2] for result in results] == [3, 3]
