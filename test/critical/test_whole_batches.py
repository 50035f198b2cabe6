"""`simple` where the examples interact, against plain backward passes over the same batches, and over many others."""

import math

import numpy as np
import problems
import pytest
import ranks
import torch
import torch.nn.functional as F
from torch import nn

import curv


def draw(n):
    x = problems.normal(n, 12)
    return x, (x[:, 0] + x[:, 1] > 0).long()


def batch_norm():
    return nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 2)).double(), F.cross_entropy


def contrastive():
    def loss(z, y):
        first, second = z.chunk(2, 1)
        return F.cross_entropy(first @ second.T, torch.arange(len(z)))

    return problems.mlp([12, 24, 16], nn.Tanh).double(), loss


def root_mean_square():
    return problems.mlp([12, 24, 1], nn.Tanh).double(), lambda z, y: (z[:, 0] - y).square().mean().sqrt()


def gradients(model, losses, scale=1):
    flat = (torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]) for loss in losses)
    return torch.stack(list(flat)) * scale


def noise_scale(G, sizes):
    """By one-way analysis of variance, with each batch weighted by its size."""
    sizes = torch.as_tensor(sizes).double().expand(len(G))
    mean = sizes @ G / sizes.sum()
    variance = sizes @ (G - mean).square().sum(1) / (len(G) - 1)
    return float(variance / (mean.square().sum() - variance / sizes.sum()))


def expected(model, loss, batches, scale=1):
    return noise_scale(gradients(model, (loss(model(x), y) for x, y in batches), scale), [len(y) for _, y in batches])


@pytest.mark.parametrize("problem", [batch_norm, contrastive, root_mean_square])
@pytest.mark.parametrize("curvature_examples", [0, 256])
def test_uneven_batches_match_plain_backward_passes(problem, curvature_examples):
    (model, loss), batches = problem(), problems.cut(draw(500), [30, 20, 25] * 6 + [50])
    state = {name: value.clone() for name, value in model.state_dict().items()}
    sizes = curv.critical_batch(model, iter(batches), loss, curvature_examples=curvature_examples)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert sizes.simple.value == pytest.approx(expected(model, loss, batches), rel=1e-8)
    assert sizes.simple.low < sizes.simple.value < sizes.simple.high
    assert math.isnan(sizes.noise.value) and "19 whole batches of 25" in " ".join(str(sizes).split())


@pytest.mark.parametrize("problem", [batch_norm, contrastive])
def test_it_is_near_the_variance_over_many_other_batches(problem):
    model, loss = problem()
    truth = expected(model, loss, problems.cut(draw(32 * 600), 32))
    for data in (problems.cut(draw(32 * 100), 32), draw(512)):
        assert 1 / 1.3 < curv.critical_batch(model, data, loss).simple.value / truth < 1.3


@pytest.mark.parametrize("problem", [batch_norm, contrastive])
def test_the_interval_covers_the_truth(problem):
    model, loss = problem()
    truth = expected(model, loss, problems.cut(draw(16 * 1500), 16))
    found = [curv.critical_batch(model, problems.cut(draw(16 * 20), 16), loss).simple for _ in range(30)]
    assert sum(each.low < truth < each.high for each in found) >= 26


@pytest.mark.parametrize(("examples", "size"), [(64, 16), (320, 32), (1024, 64)])
def test_one_batch_is_cut(examples, size):
    (model, loss), batch = batch_norm(), draw(examples)
    sizes = curv.critical_batch(model, batch, loss)
    assert sizes.simple.value == pytest.approx(expected(model, loss, problems.cut(batch, size)), rel=1e-8)
    assert "it was cut" in sizes.notes[1]


def test_a_batch_too_large_for_memory_is_cut_and_one_that_cannot_be_is_refused():
    (model, loss), batch = contrastive(), draw(8192)
    sizes = curv.critical_batch(model, batch, loss, memory_limit=3e6)
    assert sizes.simple.value == pytest.approx(expected(model, loss, problems.cut(batch, 256)), rel=1e-8)
    with pytest.raises(curv.CurvError, match="does not let us split"):
        curv.critical_batch(model, problems.cut(batch, 2048), loss, memory_limit=1e6)
    with pytest.raises(curv.CurvError, match="at least 3 batches"):
        curv.critical_batch(model, draw(3), loss)


def test_a_short_last_batch_is_left_out_and_all_the_data_still_leaves_an_interval():
    (model, loss), batches = batch_norm(), problems.cut(draw(321), 32)
    assert curv.critical_batch(model, batches, loss).simple.value == pytest.approx(expected(model, loss, batches[:-1]))
    simple = curv.critical_batch(model, batches[:-1], loss, dataset_size=320).simple
    assert simple.low < simple.value < simple.high


def test_adam_and_sketches():
    model, loss = batch_norm()
    model[0], model[1], model[3] = nn.Linear(12, 3000, bias=False), nn.BatchNorm1d(3000), nn.Linear(3000, 2)
    adam, batches = torch.optim.Adam(model.double().parameters(), lr=0), problems.cut(draw(80), 4)
    loss(model(batches[0][0]), batches[0][1]).backward()
    adam.step()
    scale = torch.cat([(p.grad.abs() + 1e-8).rsqrt().flatten() for p in model.parameters()])
    sizes = curv.critical_batch(model, batches, loss, optimizer=adam, memory_limit=1.2e7)
    assert sizes.simple.value == pytest.approx(expected(model, loss, batches, scale), rel=1e-6)
    assert "sketches" in str(sizes)


def test_mixup_in_a_training_step():
    model, batches = problems.mlp([12, 24, 2], nn.Tanh).double(), problems.cut(draw(32 * 60), 32)

    def step(batch):
        (x, y), share, others = batch, np.random.beta(1, 1), torch.randperm(len(batch[1]))
        logits = model(share * x + (1 - share) * x[others])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[others])

    np.random.seed(0)
    sizes = curv.critical_batch(model, batches, training_step=step)
    assert "60 whole batches of 32" in sizes.notes[0]
    assert sizes.simple.value == pytest.approx(noise_scale(gradients(model, map(step, batches)), 32), rel=1e-8)


def sharded():
    torch.manual_seed(1)
    return *batch_norm(), problems.cut(draw(640), 32)


def on_each_rank(rank, world_size):
    model, loss, batches = sharded()
    model = nn.parallel.DistributedDataParallel(model)
    return [curv.critical_batch(model, shards[rank], loss) for shards in ([batches[:7], batches[7:]], [[], batches])]


def test_every_rank_gets_the_single_process_result():
    model, loss, batches = sharded()
    alone = curv.critical_batch(model, batches, loss)
    for sizes in (sizes for results in ranks.run(on_each_rank, world_size=2) for sizes in results):
        assert (sizes.simple.value, sizes.simple.high) == pytest.approx((alone.simple.value, alone.simple.high))
        assert sizes.notes == alone.notes


def test_sorted_batches_get_a_warning():
    (model, loss), (x, y) = batch_norm(), draw(640)
    assert "sorted" not in str(curv.critical_batch(model, problems.cut((x, y), 8), loss))
    with pytest.warns(UserWarning, match="Shuffle"):
        curv.critical_batch(model, problems.cut((x[y.argsort()], y.sort().values), 8), loss)


def test_batches_of_two_sources_are_compared_whole():
    def step(batch):
        return F.cross_entropy(model(batch["a"][0]), batch["a"][1]) + model(batch["b"]).square().mean()

    model = problems.mlp([12, 2], nn.Tanh).double()
    batches = [{"a": draw(12), "b": draw(4)[0] + 1} for _ in range(20)]
    gradients = torch.stack(
        [nn.utils.parameters_to_vector(torch.autograd.grad(step(b), list(model.parameters()))) for b in batches]
    )
    variance = gradients.var(0).sum()
    sizes = curv.critical_batch(model, batches, training_step=step)
    assert sizes.simple.value == pytest.approx(16 * variance / (gradients.mean(0).square().sum() - variance / 20))
    with pytest.raises(curv.CurvError, match=r"several sources.*at least 3 batches"):
        curv.critical_batch(model, batches[:1], training_step=step)
