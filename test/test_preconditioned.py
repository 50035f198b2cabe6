"""`optimizer=` in `analyze` and the per-example calls, against dense gradients times D^-½."""

import oracle
import pytest
import torch
from operator_cases import classifier, cut, trained
from problems import MeanOverPositions, assert_block, normal
from torch import nn
from torch.testing import assert_close

import curv


def sequences():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4), nn.Tanh(), MeanOverPositions(), nn.Linear(4, 3))
    return model.double(), (torch.randint(4, (6, 5)), torch.arange(6) % 3), nn.CrossEntropyLoss()


def images():
    model = nn.Sequential(nn.Conv1d(2, 4, 2, groups=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
    return model.double(), (normal(5, 2, 4), torch.arange(5) % 3), nn.CrossEntropyLoss()


@pytest.mark.parametrize("problem", [classifier, sequences, images])
def test_the_per_example_calls_and_analyze(problem):
    model, batch, loss = arguments = problem()
    optimizer, scale = trained(*arguments)
    G, H = oracle.gradient_matrix(*arguments) * scale, scale[:, None] * oracle.gauss_newton(*arguments) * scale

    def joined(call, start):
        return torch.cat([part.flatten(start) for part in call(*arguments, optimizer=optimizer).values()], start)

    assert_close(joined(curv.per_example_grads, 1), G)
    assert_close(joined(curv.gradient_variance, 0), G.var(0, correction=0))
    assert_close(sum(curv.per_example_sq_norms(*arguments, optimizer=optimizer).values()), G.square().sum(1))
    assert_close(curv.per_example_gram(*arguments, optimizer=optimizer), G @ G.T)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    report = curv.analyze(model, cut(batch, 3), loss, optimizer=optimizer)
    assert_block(report.total, oracle.statistics(H, G, weights), rtol=1e-6)
    sampled = curv.analyze(*arguments, optimizer=optimizer, samples=2)
    assert sampled.total["grad_curv"] == pytest.approx(report.total["grad_curv"])


def test_a_large_model_gets_the_exact_sharpness(monkeypatch):
    monkeypatch.setattr("curv._analyze.analysis_plan.MAX_EXACT_SIDE", 20)
    optimizer, scale = trained(*(arguments := classifier()))
    total = curv.analyze(*arguments, optimizer=optimizer).total
    expected = torch.linalg.eigvalsh(scale[:, None] * oracle.gauss_newton(*arguments) * scale)[-1]
    assert total.method == "block-diagonal" and total["H_l2"] == pytest.approx(float(expected), rel=1e-4)


def test_sgd_changes_nothing_and_kronecker_methods_are_refused():
    model, _, _ = arguments = classifier()
    sgd = torch.optim.SGD(model.parameters())
    assert_close(curv.per_example_gram(*arguments, optimizer=sgd), curv.per_example_gram(*arguments))
    with pytest.raises(curv.CurvError, match="no Kronecker factors"):
        curv.analyze(*arguments, optimizer=trained(*arguments)[0], method="kron")
