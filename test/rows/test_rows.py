"""Every product of factored rows against rows that are written out by loops."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop import normal

from curv._linalg.kronecker import KroneckerFactors
from curv._rows import DenseTerm, Factor, LookupTerm, OuterTerm, Rows, concatenate, paired_gram
from curv._rows import rows as rows_module
from curv._rows.symmetric import own_products

KINDS = st.lists(st.sampled_from(["outer", "transposed", "lookup", "dense"]), max_size=3)


def make(kinds, k, n, groups, left, right, positions):
    terms, dense = [], torch.zeros(k, n, groups, left, right, dtype=torch.float64)
    for kind in kinds:
        a, b = normal(k, n, groups, left, positions), normal(k, n, groups, right, positions)
        if kind == "dense":
            values = normal(k, n, groups * left * right, positions)
            terms.append(DenseTerm(values))
            dense += values.sum(-1).view_as(dense)
            continue
        if kind == "lookup" and groups == 1:
            indices = torch.randint(left, (1, n, 1, 1, positions))
            terms.append(LookupTerm(Factor(b), Factor(indices, vocabulary=left), True))
            a = (indices == torch.arange(left)[:, None]).double()
        elif kind == "outer":
            terms.append(OuterTerm(Factor(a), Factor(b := b[:1])))
        else:
            terms.append(OuterTerm(Factor(b), Factor(a := a[:1]), True))
        for t in range(positions):
            dense += a[..., :, None, t] * b[..., None, :, t]
    rows = Rows((), k, n, groups * left * right, torch.float64, torch.device("cpu")).plus(terms)
    return rows, dense.view(k, n, -1)


@pytest.fixture(params=[2**23, 16], ids=["whole", "chunked"])
def _chunk_size(request, monkeypatch):
    for name in ("_MATMUL_CHUNK", "_CACHE_CHUNK", "_PAIRED_BYTES"):
        monkeypatch.setattr(rows_module, name, request.param)


@pytest.mark.usefixtures("_chunk_size")
@given(KINDS, KINDS, st.integers(1, 3), st.integers(1, 4), st.integers(1, 2), st.sampled_from([1, 3, 40]), st.data())
def test_products_match_dense_rows(kinds, other_kinds, k, n, groups, width, data):
    shape = groups, width, width + 1
    rows, dense = make(kinds, k, n, *shape, data.draw(st.integers(1, 3)))
    other, other_dense = make(other_kinds, 2, 3, *shape, 2)
    dense, other_dense = dense.flatten(0, 1), other_dense.flatten(0, 1)
    vectors, weights = normal(rows.size, 2), normal(k * n, 3)
    for found, expected in (
        (rows.dense(), dense),
        (rows.compact().dense(), dense),
        (rows.sq_norms(), dense.square().sum(1)),
        (rows.gram(), dense @ dense.T),
        (rows.gram(other), dense @ other_dense.T),
        (rows.matvec(vectors), dense @ vectors),
        (rows.rmatvec(weights), dense.T @ weights),
        (rows.column_sq_sums(), dense.square().sum(0)),
        (rows.column_moments(), (dense.mean(0), (dense - dense.mean(0)).square().sum(0))),
        (rows.scaled(weights[:, 0].view(k, n)).dense(), dense * weights[:, :1]),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-10)


@pytest.mark.usefixtures("_chunk_size")
@pytest.mark.parametrize("kinds", [*itertools.combinations_with_replacement(["outer", "transposed", "lookup"], 2)])
def test_wide_layers_use_cross_terms_of_positions(kinds):
    rows, dense = make(kinds, 2, 3, 1, 50, 60, 2)
    dense = dense.flatten(0, 1)
    torch.testing.assert_close(rows.gram(), dense @ dense.T)
    torch.testing.assert_close(rows.sq_norms(), dense.square().sum(1))


@given(KINDS, KINDS, st.integers(1, 3), st.integers(1, 3))
def test_batches_of_different_structure_concatenate(first_kinds, second_kinds, k, positions):
    first, first_dense = make(first_kinds, k, 2, 1, 4, 3, positions)
    second, second_dense = make(second_kinds, 2, 3, 1, 4, 3, 2)
    expected = torch.zeros(max(k, 2), 5, 12, dtype=torch.float64)
    expected[:k, :2], expected[:2, 2:] = first_dense, second_dense
    torch.testing.assert_close(concatenate([first, second]).dense(), expected.flatten(0, 1))


@pytest.mark.parametrize("length", [4096, 4098, 4099])
@pytest.mark.parametrize("count", [3, 50])
def test_long_rows_are_multiplied_in_parts(count, length):
    rows = normal(2, count, length)
    torch.testing.assert_close(own_products(rows), torch.einsum("gik,gjk->gij", rows, rows))


def test_wide_kronecker_factors():
    inputs, backprops = normal(5, 3, 600), normal(5, 3, 2)
    term = OuterTerm(Factor.from_last_axis(backprops), Factor.from_last_axis(inputs))
    factors = KroneckerFactors.of(Rows((term,), 1, 5, 1200, torch.float64, torch.device("cpu")), expand=True)
    torch.testing.assert_close(factors.inputs[0], torch.einsum("nta,ntb->ab", inputs, inputs))


@pytest.mark.parametrize("numbers", [2**23, 2**13], ids=["whole", "in spans"])
@pytest.mark.parametrize("kinds", [["outer"], ["transposed"], ["lookup"], ["outer", "lookup"], ["outer", "transposed"]])
def test_stacks_that_share_their_inputs(kinds, numbers, monkeypatch):
    monkeypatch.setattr(rows_module, "_MATMUL_CHUNK", numbers)
    monkeypatch.setattr(paired_gram, "_CACHE_CHUNK", 1)
    monkeypatch.setattr(Rows, "_shared_cost", 0)
    rows, dense = make(kinds, 3, 5, 1, 70, 67, 17)
    dense = dense.flatten(0, 1)
    torch.testing.assert_close(rows.gram(), dense @ dense.T, rtol=1e-11, atol=1e-8)


@pytest.mark.parametrize("offset", [0, 300], ids=["plain", "cancelling"])
def test_pairing_positions_in_float32_loses_no_digits(offset):
    backprops, inputs = normal(4, 3, 1, 16, 256), normal(1, 3, 1, 16, 512) + offset
    backprops, inputs = (backprops - backprops.mean(3, keepdim=True)).float().mT, inputs.float().mT
    rows = Rows((OuterTerm(Factor(backprops), Factor(inputs)),), 4, 3, 256 * 512, torch.float64, torch.device("cpu"))
    dense = (backprops.double() @ inputs.double().mT).flatten(2).flatten(0, 1)
    expected = dense @ dense.T
    torch.testing.assert_close(rows.gram(chunk_dtype=torch.float32), expected, rtol=0, atol=5e-7 * expected.max())
