"""Operations whose fused form has no second derivative, or a wrong one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import curv
from curv._torch import plain_forms


def by_differences(model, batch, loss, step=1e-6):
    """The Hessian from torch's own first derivatives."""
    centre = parameters_to_vector(model.parameters()).detach()

    def gradient(point):
        vector_to_parameters(point, model.parameters())
        return parameters_to_vector(torch.autograd.grad(loss(model(batch[0]), batch[1]), [*model.parameters()]))

    rows = [gradient(centre + axis) - gradient(centre - axis) for axis in step * torch.eye(len(centre)).double()]
    vector_to_parameters(centre, model.parameters())
    return torch.stack(rows) / (2 * step)


def assert_right_hessian(model, batch, loss):
    expected = by_differences(model, batch, loss)
    op = curv.curvature(model, batch, loss, kind="hessian")
    assert_close(op @ torch.eye(len(expected)).double(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(wrap, dim):
    model = nn.Sequential(wrap(nn.Linear(3, 4).double(), dim=dim), nn.Tanh(), nn.Linear(4, 2).double())
    assert_right_hessian(model, (torch.randn(6, 3).double(), torch.arange(6) % 2), nn.CrossEntropyLoss())


@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid(inplace):
    model = nn.Sequential(nn.Linear(3, 4), nn.Hardsigmoid(inplace), nn.Linear(4, 2)).double()
    assert_right_hessian(model, (5 * torch.randn(6, 3).double(), torch.arange(6) % 2), nn.CrossEntropyLoss())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    model = nn.Sequential(nn.EmbeddingBag(5, 3, mode=mode), nn.Tanh(), nn.Linear(3, 2)).double()
    assert_right_hessian(model, (torch.randint(5, (6, 4)), torch.arange(6) % 2), nn.CrossEntropyLoss())


@given(
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=4),
    mode=st.sampled_from(["sum", "weighted", "mean", "max"]),
    padding_idx=st.sampled_from([None, 0, -1]),
    closed=st.booleans(),
)
def test_plain_bags_have_the_fused_value_and_gradient(sizes, mode, padding_idx, closed):
    table = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    indices, offsets = torch.randint(4, (sum(sizes),)), torch.tensor([0, *sizes]).cumsum(0)[: len(sizes) + closed]
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": closed}
    if mode == "weighted":
        options |= {"mode": "sum", "per_sample_weights": torch.randn(len(indices)).double()}

    def evaluate():
        bags = F.embedding_bag(indices, table, offsets, **options)
        return bags, torch.autograd.grad(bags.sin().sum(), table)

    expected = evaluate()
    with plain_forms:
        assert_close(evaluate(), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_without_cudnn(kind):
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.lstm, torch.gru, torch.rnn_tanh):
                settings.append(torch.backends.cudnn.enabled)
            return function(*args, **(kwargs or {}))

    layer, x, settings = kind(3, 2), torch.randn(4, 2, 3), []
    with Watcher():
        with plain_forms:
            plain = layer(x)
        assert_close(layer(x), plain)
    assert settings == [False, True]


def test_ctc():
    def loss(output, targets):
        return nn.CTCLoss()(output.log_softmax(2).transpose(0, 1), *targets)

    targets = torch.randint(1, 4, (4, 3)), torch.tensor([6, 4, 6, 5]), torch.tensor([2, 0, 3, 2])
    assert_right_hessian(nn.Linear(3, 4).double(), (torch.randn(4, 6, 3).double(), targets), loss)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 6), st.integers(0, 4)), min_size=1, max_size=4),
    form=st.sampled_from(["padded", "joined", "unbatched"]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    zero_infinity=st.booleans(),
    blank=st.sampled_from([0, 3]),
)
def test_plain_ctc_has_the_fused_value_and_gradient(lengths, form, reduction, zero_infinity, blank):
    frames, counts = zip(*lengths, strict=True)
    logits = torch.randn(6, len(lengths), 4, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(1, 3, (len(lengths), 4))
    if form == "joined":
        labels = torch.cat([row[:count] for row, count in zip(labels, counts, strict=True)])

    def evaluate():
        arguments = logits.log_softmax(2), labels, frames, counts
        if form == "unbatched":
            arguments = arguments[0][:, 0], labels[0, : counts[0]], torch.tensor(frames[0]), torch.tensor(counts[0])
        value = F.ctc_loss(*arguments, blank, reduction, zero_infinity)
        return value, torch.autograd.grad(value.sum(), logits) if value.isfinite().all() else None

    expected = evaluate()
    with plain_forms:
        assert_close(evaluate(), expected)


def test_the_fused_forms_come_back_after_an_error():
    before = torch.ctc_loss, torch._weight_norm, torch.backends.cuda.flash_sdp_enabled()
    with pytest.raises(KeyError), plain_forms:
        raise KeyError
    assert (torch.ctc_loss, torch._weight_norm, torch.backends.cuda.flash_sdp_enabled()) == before
