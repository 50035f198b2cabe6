"""`curv.curvature`, `curv.analyze` and the dataset calls on three ranks with uneven shards, one of them empty."""

import pytest
import ranks
import torch
from operator_cases import KINDS, classifier, cut, dense
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import curv

OPTIONS = [*({"kind": kind} for kind in KINDS), {"kind": "ggn", "samples": 2}, {"kind": "ekfac", "samples": 2}]


def problem():
    torch.manual_seed(0)
    model, batch, _ = classifier()
    return model, batch, nn.CrossEntropyLoss(torch.tensor([1, 3, 0.5]).double())


def results(op):
    estimates = op.trace(products=8), op.frobenius_norm(products=8)
    return {
        "matrix": dense(op),
        "top": op.top_eigenvalues(1),
        "estimates": [(e.value, e.low, e.high) for e in estimates],
        "diagonal": op.diagonal(products=8).value,
        "solution": op.solve(torch.ones(39), 3.0),
    }


def statistics(*arguments):
    reports = (
        curv.analyze(*arguments, **options) for options in ({}, {"samples": 2}, {"method": "ekfac", "samples": 2})
    )
    return [[*map(dict, report.values()), report.total["grad_curv"], report.total["H_l2"]] for report in reports]


def noisy_rate(cut_of):
    """Under an Adam that has never had a gradient for the weights of the last input."""
    model, (x, y), _ = problem()
    targets, adam = nn.functional.one_hot(y).double(), torch.optim.Adam(model.parameters())
    nn.functional.mse_loss(model(x * (torch.arange(5) < 4)), targets).backward()
    adam.step()
    return curv.curvature(model, cut_of(x, targets), nn.MSELoss(), optimizer=adam).max_learning_rate(batch_size=4)


def over_the_dataset(model, data, loss):
    query = cut(problem()[1], 3)[0]
    top = curv.influence(model, data, loss, query=query, top=5, samples=2)
    return dict(curv.example_scores(model, data, loss)), curv.influence(model, data, loss, query=query), tuple(top)


def compared(model, data, loss):
    def terms(output, targets):
        return {"a": loss(output, targets), "b": output.square().mean()}

    found = curv.compare_gradients(model, {"a": data, "b": data}, loss), curv.compare_gradients(model, data, terms)
    return [torch.tensor(each.to_pandas().to_numpy()).nan_to_num(0) for each in found]


def cases(rank, world_size):
    model, (x, y), loss = problem()
    shard = [cut((x[:8], y[:8]), 5), [], (x[8:], y[8:])][rank]
    wrapped = nn.parallel.DistributedDataParallel(model)
    found = {"results": [results(curv.curvature(wrapped, shard, loss, **options)) for options in OPTIONS]}
    found["statistics"] = statistics(wrapped, shard, loss)
    dataset = TensorDataset(x, y)
    shuffled = DataLoader(dataset, 3, sampler=DistributedSampler(dataset))  # which repeats one of the 11 examples
    found["dataset"] = [over_the_dataset(wrapped, data, loss) for data in (shard, shuffled)]
    found["compared"] = compared(wrapped, shard, loss)
    found["rate"] = noisy_rate(lambda x, y: [cut((x[:8], y[:8]), 5), [], (x[8:], y[8:])][rank])

    def fails_later(output, targets):
        if broken and rank == 2:
            raise KeyError("only here")
        return loss(output, targets)

    broken = False
    op = curv.curvature(model, cut((x, y), 6), fails_later)
    broken = True
    found["errors"] = {
        "product": ranks.caught(op.top_eigenvalues),
        "start": ranks.caught(lambda: curv.curvature(model, shard, fails_later, kind="kron")),
        "analyze": ranks.caught(lambda: curv.analyze(model, shard, fails_later)),
        "scores": ranks.caught(lambda: curv.example_scores(model, shard, fails_later)),
        "compare": ranks.caught(lambda: curv.compare_gradients(model, {"a": shard, "b": shard}, fails_later)),
        "query": ranks.caught(lambda: curv.influence(model, shard, loss, query=(x + rank, y))),
        "vector": ranks.caught(lambda: op @ torch.full((39,), float(rank))),
        "kind": ranks.caught(lambda: curv.curvature(model, shard, loss, kind=KINDS[rank])),
    }
    if rank == 0:
        found["alone"] = dense(curv.curvature(model, (x, y), loss, distributed=False))
    model[0].bias.data += rank
    found["errors"]["model"] = ranks.caught(lambda: curv.curvature(model, shard, loss))
    return found


@pytest.fixture(scope="module")
def launched():
    return ranks.run(cases, world_size=3)


@pytest.mark.parametrize("index", range(len(OPTIONS)))
def test_every_rank_gets_the_single_process_result(launched, index):
    expected = results(curv.curvature(*problem(), **OPTIONS[index]))
    for found in launched:
        assert_close(found["results"][index], expected)


def test_every_rank_gets_the_single_process_report(launched):
    expected = statistics(*problem())
    for found in launched:
        assert_close(found["statistics"], expected)


def test_every_rank_gets_the_single_process_answers_over_the_dataset(launched):
    for found in launched:
        assert_close(found["dataset"], [over_the_dataset(*problem())] * 2)
        assert_close(found["compared"], compared(*problem()))


@pytest.mark.filterwarnings("ignore:.*too young")
def test_every_rank_gets_the_single_process_learning_rate(launched):
    assert [found["rate"] for found in launched] == pytest.approx([noisy_rate(lambda x, y: (x, y))] * 3)


def test_one_rank_can_work_alone(launched):
    assert_close(launched[0]["alone"], dense(curv.curvature(*problem())))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("product", "only here"),
        ("start", "only here"),
        ("analyze", "only here"),
        ("scores", "only here"),
        ("compare", "only here"),
        ("query", "same"),
        ("vector", "different"),
        ("kind", "same"),
        ("model", "different"),
    ],
)
def test_an_error_reaches_every_rank(launched, case, message):
    for found in launched:
        assert message in str(found["errors"][case])
