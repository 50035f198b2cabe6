import torch
from hypothesis import given
from hypothesis import strategies as st

from curv._rows import Factor, OuterTerm, Rows
from curv._snr.weighted_sums import WeightedSums


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2, 40]), st.sampled_from([1, 5]))
def test_equals_the_dense_sums_for_any_cut(examples, cut, count, positions):
    left, right = torch.randn(examples, positions, 3), torch.randn(examples, positions, 4)
    dense = torch.einsum("ntl,ntr->nlr", left.double(), right.double()).flatten(1)
    weights = 1e-60 * torch.randn(examples, count).double() * torch.arange(1, examples + 1)[:, None]
    sums, norms = WeightedSums(examples, count, left.device), []
    for a, b, w in zip(left.split(cut), right.split(cut), weights.split(cut), strict=True):
        term = OuterTerm(Factor.from_last_axis(a), Factor.from_last_axis(b))
        sums.next_examples(w)
        norms.append(sums.add("weight", Rows((term,), 1, len(a), 12, a.dtype, a.device)))
    torch.testing.assert_close(sums.sq_norms, (weights.T @ dense).square().sum(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.cat(norms).double(), dense.square().sum(1), rtol=1e-5, atol=0)
