"""Kronecker and EKFAC statistics against dense Kronecker products.

EKFAC is unique only where no factor has a repeated eigenvalue along which H is not zero. A pooled factor
of low rank has such eigenvalues, so those cases have more examples than the factor is wide.
"""

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import (
    LOSSES,
    ClassesFirst,
    MeanOverPositions,
    assert_block,
    assert_report,
    cut,
    mlp,
    normal,
    with_loss,
)
from torch import nn

import curv

both = pytest.mark.parametrize("method", ["kron", "ekfac"])
seeds = st.integers(0, 2**16)
few = settings(max_examples=4)


def check(problem, method, form):
    model, batch, loss = problem
    expected = oracle.analyze(*problem, method, form)
    report = curv.analyze(model, cut(batch, 5), loss, method=method)
    assert_report(report, expected, rtol=1e-6, block_diagonal=True)
    return report


@both
@settings(max_examples=8)
@given(seeds, st.lists(st.integers(2, 5), min_size=2, max_size=4), st.integers(3, 12), st.sampled_from([*LOSSES]))
def test_linear_layers(method, seed, widths, n, loss):
    torch.manual_seed(seed)
    report = check(with_loss(mlp(widths, nn.Tanh), normal(n, widths[0]), loss), method, "reduce")
    assert [report[name].method for name in report] == [method, "exact"] * (len(widths) - 1)


@both
@few
@given(seeds, st.integers(1, 6), st.integers(1, 6), st.integers(2, 12))
def test_one_linear_layer_under_squared_error_is_exact(method, seed, inputs, outputs, n):
    torch.manual_seed(seed)
    problem = with_loss(mlp([inputs, outputs], bias=False), normal(n, inputs), "mse")
    assert_block(curv.analyze(*problem, method=method)["0.weight"], oracle.analyze(*problem)["0.weight"])


@both
@few
@given(seeds, st.integers(2, 4), st.sampled_from(["cross_entropy", "ignore_index", "all_options", "bce"]))
def test_a_loss_per_position_uses_kfac_expand(method, seed, positions, loss):
    torch.manual_seed(seed)
    model = nn.Sequential(*mlp([3, 4, 3], nn.Tanh), nn.LayerNorm(3, eps=0.5), ClassesFirst())
    check(with_loss(model.double(), normal(6, positions, 3), loss), method, "expand")


@both
@few
@given(seeds, st.integers(2, 4), st.sampled_from(["cross_entropy", "ignore_index", "mse"]))
def test_a_loss_per_example_uses_kfac_reduce(method, seed, positions, loss):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), MeanOverPositions(), nn.Linear(4, 3)).double()
    check(with_loss(model, normal(7, positions, 3), loss), method, "reduce")


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(("method", "form"), [("kron", "expand"), ("kron", "reduce"), ("ekfac", "reduce")])
def test_embeddings(method, form, padding_idx):
    last = ClassesFirst() if form == "expand" else MeanOverPositions()
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx), nn.Tanh(), nn.Linear(3, 3), last).double()
    check(with_loss(model, torch.randint(5, (8, 4)), "cross_entropy"), method, form)


def test_ekfac_of_an_embedding():
    """Each token has its own count, since equal eigenvalues would leave the basis undefined."""
    tokens = torch.arange(4).repeat_interleave(torch.tensor([1, 2, 4, 5]))[torch.randperm(12)].view(4, 3)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 3), ClassesFirst()).double()
    check(with_loss(model, tokens, "cross_entropy"), "ekfac", "expand")


CONVOLUTIONS = {
    "plain": lambda: nn.Conv2d(2, 3, 2),
    "strided": lambda: nn.Conv2d(2, 2, (3, 2), stride=2, padding=1),
    "dilated": lambda: nn.Conv1d(2, 3, 2, dilation=2, padding="same", padding_mode="reflect"),
    "grouped": lambda: nn.Conv1d(4, 6, 2, groups=2),
    "depthwise": lambda: nn.Conv2d(3, 3, 2, groups=3),
    "volume": lambda: nn.Conv3d(1, 2, 2, stride=2),
}


@pytest.mark.parametrize(("method", "form"), [("kron", "expand"), ("kron", "reduce"), ("ekfac", "reduce")])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions(method, form, kind):
    layer = CONVOLUTIONS[kind]()
    inputs = normal(2 if form == "expand" else 13, layer.in_channels, *[4] * len(layer.kernel_size))
    model = nn.Sequential(layer, nn.Tanh()).double()
    if form == "reduce":
        model.extend([nn.Flatten(), nn.Linear(model(inputs)[0].numel(), 2).double().requires_grad_(False)])
    report = check(with_loss(model, inputs, "cross_entropy"), method, form)
    assert report["0.weight"].method == method


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        mask = x[..., :1] < 5
        return self.head((self.inner(x).tanh() * mask).sum(1) / mask.sum(1))


@both
def test_padding_counts_in_neither_factor(method):
    inputs = normal(7, 4, 3)
    inputs[::2, 2:] = 9
    model, (inputs, targets), loss = problem = with_loss(MaskedMean().double(), inputs, "cross_entropy")
    check(problem, method, "reduce")
    longer = torch.cat([inputs, torch.full_like(inputs, 9)], 1)
    expected = oracle.analyze(*problem, method)["inner.weight"]
    assert_block(curv.analyze(model, (longer, targets), loss, method=method)["inner.weight"], expected)


@both
def test_a_layer_called_twice_has_the_positions_of_both_calls(method):
    shared = nn.Linear(3, 3)
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), nn.Linear(3, 2)).double()
    check(with_loss(model, normal(7, 3), "cross_entropy"), method, "reduce")


def test_leading_lyapunov_values_of_a_large_block():
    problem = with_loss(mlp([33, 32, 3], nn.Tanh), normal(40, 33), "cross_entropy")
    block = curv.analyze(*problem, method="kron", params="0.weight")["0.weight"]
    H, G = oracle.kronecker(*problem, "0.weight", "reduce"), oracle.gradient_matrix(*problem, ["0.weight"])
    expected = oracle.statistics(H, G, problem[0][0].weight.detach())
    assert len(block.spectra["lyap"]) < block["H_rank"]
    expected["spectra"]["lyap"] = expected["spectra"]["lyap"][: len(block.spectra["lyap"])]
    assert_block(block, expected, rtol=1e-6)


def test_auto_turns_to_kronecker_when_rows_and_parameters_both_exceed_2048():
    model = mlp([65, 32, 42], nn.Tanh)

    def methods(n):
        report = curv.analyze(*with_loss(model, normal(n, 65), "mse"), params="0.*")
        return [report[name].method for name in report]

    assert methods(5) == ["exact", "exact"]
    assert methods(49) == ["kron", "exact"]  # 2,058 rows and 2,080 weights


@pytest.mark.parametrize(("last", "method"), [(MeanOverPositions, "exact"), (ClassesFirst, "kron")])
def test_kron_means_the_same_in_analyze_and_curvature_for_a_wide_embedding(last, method):
    """Pooled over positions, the lookups' factor is dense and too wide. Otherwise it is diagonal."""
    model = nn.Sequential(nn.Embedding(10_000, 4), nn.Linear(4, 3), last()).double()
    problem = with_loss(model, torch.randint(10_000, (6, 5)), "cross_entropy")
    block = curv.analyze(*problem, method="kron", params="0.weight")["0.weight"]
    op = curv.curvature(*problem, kind="kron", params="0.weight")
    assert block.method == method
    assert block["H_fro"] == pytest.approx(float(op.frobenius_norm()), rel=1e-9)
    if method == "exact":
        assert block["H_fro"] == pytest.approx(float(curv.curvature(*problem, params="0.weight").frobenius_norm()))
