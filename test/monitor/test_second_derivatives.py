"""The Monitor's second derivatives of fused operations, against differences of torch's own gradients."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from loop import normal
from torch.nn.attention import SDPBackend, sdpa_kernel

from curv._graph import graph
from curv._monitor import second_derivatives
from curv._torch import plain_forms


def assert_right_product(function, *inputs, step=1e-6):
    def loss(*values):
        return function(*values).sin().sum()

    def gradient(sign):
        values = [(x + sign * step * v).requires_grad_() for x, v in zip(inputs, directions, strict=True)]
        return [part.to_dense() for part in torch.autograd.grad(loss(*values), values)]

    directions = [torch.randn_like(x) for x in inputs]
    expected = [(up - down) / (2 * step) for up, down in zip(gradient(1), gradient(-1), strict=True)]
    value = loss(*(leaves := [x.clone().requires_grad_() for x in inputs]))
    nodes = list(graph.walk([graph.edge_of(value)]))
    assert any(graph.kind_of(node) in second_derivatives._DERIVATIVES for node in nodes)
    with second_derivatives.with_second_derivatives(nodes):
        slopes = [part.to_dense() for part in torch.autograd.grad(value, leaves, create_graph=True)]
        found = torch.autograd.grad(slopes, leaves, directions)
    torch.testing.assert_close([part.to_dense() for part in found], expected, rtol=1e-5, atol=1e-7)


@given(
    lengths=st.tuples(st.integers(1, 20), st.integers(2, 20)),
    mask=st.sampled_from([None, "causal", "keys", "pairs"]),
    scale=st.sampled_from([None, 0.3]),
    shared=st.booleans(),
)
def test_attention_in_chunks(lengths, mask, scale, shared):
    allowed = {"keys": torch.rand(2, 1, 1, lengths[1]) < 0.8, "pairs": torch.rand(lengths) < 0.6}.get(mask)

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def attend(query, key, value):
        value = key if shared else value
        return F.scaled_dot_product_attention(query, key, value, allowed, is_causal=mask == "causal", scale=scale)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(second_derivatives, "_FEWEST_SCORES", 1)
        keys = normal(2, 2, 2, lengths[1], 2)
        assert_right_product(lambda q, kv: attend(q, *kv), normal(2, 2, lengths[0], 2), keys)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may not fuse it on CPUs")
def test_attention_with_groups_of_queries():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    assert_right_product(attend, normal(2, 4, 3, 2), normal(2, 2, 3, 2))


@pytest.mark.parametrize(("dim", "shape"), [(0, (3, 1)), (1, (1, 4))])
def test_weight_norm(dim, shape):
    assert_right_product(lambda v, g: torch._weight_norm(v, g, dim), normal(3, 4), normal(*shape))


@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid(inplace):
    assert_right_product(lambda x: F.hardsigmoid(4 * x, inplace), normal(20))


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_ctc(kind):
    targets = torch.randint(1, 4, (3, 3)), kind([6, 4, 6]), kind([2, 0, 3])
    assert_right_product(lambda logits: F.ctc_loss(logits.log_softmax(2), *targets), normal(6, 3, 4))


@given(
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(sum),
    mode=st.sampled_from(["sum", "weighted", "mean", "max"]),
    padding_idx=st.sampled_from([None, 0, -1]),
    closed=st.booleans(),
    sparse=st.booleans(),
)
def test_embedding_bags(sizes, mode, padding_idx, closed, sparse):
    indices, offsets = torch.randint(4, (sum(sizes),)), torch.tensor([0, *sizes]).cumsum(0)[: len(sizes) + closed]
    options = {"padding_idx": padding_idx, "include_last_offset": closed, "sparse": sparse and mode != "max"}

    def bags(table, weights=None):
        kind = "sum" if mode == "weighted" else mode
        return F.embedding_bag(indices, table, offsets, mode=kind, per_sample_weights=weights, **options)

    assert_right_product(bags, normal(4, 3), *[normal(len(indices))] * (mode == "weighted"))


@pytest.mark.parametrize(("mode", "sparse"), [("max", False), ("mean", True)])
def test_a_plain_bag_breaks_ties_as_the_fused_one_and_stays_sparse(mode, sparse):
    table, indices, found = torch.ones(5, 2, requires_grad=True), torch.tensor([[3, 1, 4], [0, 2, 0]]), []
    for context in (nullcontext(), plain_forms):
        with context:
            found += torch.autograd.grad(F.embedding_bag(indices, table, mode=mode, sparse=sparse).sum(), table)
    assert found[1].is_sparse == sparse
    torch.testing.assert_close(found[1].to_dense(), found[0].to_dense())
