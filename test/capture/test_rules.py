"""Each layer rule against a loop. Without the self-check, which would hide a wrong rule behind the general route."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from loop import Net, assert_matches, normal
from torch import nn

import curv
from curv._capture import rule_check, rules
from curv._rows import conv_patches


def assert_fast(layer, inputs):
    layer = layer.double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    assert not assert_matches(layer, inputs, check=False)
    assert not assert_matches(layer, inputs)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_linear(axes, inputs, outputs, bias):
    assert_fast(nn.Linear(inputs, outputs, bias), normal(*axes, inputs))


@st.composite
def convolutions(draw):
    rank, transposed, groups = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.integers(1, 2))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"kernel_size": per_axis(1, 3), "stride": per_axis(1, 2), "dilation": per_axis(1, 2)}
    options |= {"padding": per_axis(0, 2), "groups": groups}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in options["stride"])
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    return kind(2 * groups, 3 * groups, **options), normal(3, 2 * groups, *per_axis(5, 6))


@given(convolutions(), st.sampled_from([0, 100]))
def test_convolutions(case, short_run):
    with mock.patch.object(conv_patches, "_SHORT_RUN", short_run):  # both ways to unfold
        assert_fast(*case)


@given(convolutions(), st.booleans())
def test_float32_convolutions_through_torchs_kernel(case, channels_last):
    assert_convolved(*case, channels_last, fewest_channels=1)


@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.booleans(), st.booleans(), st.data())
def test_a_convolution_to_few_channels(rank, groups, few, transposed, channels_last, data):
    kernel, padding, dilation = (data.draw(st.tuples(*[st.integers(low, 3)] * rank)) for low in (1, 0, 1))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    channels = (few * groups, 5 * groups) if transposed else (5 * groups, few * groups)
    layer = kind(*channels, kernel, padding=padding, dilation=dilation, groups=groups)
    assert_convolved(layer, normal(3, channels[0], *range(7, 7 + rank)), channels_last, fewest_channels=16)


@given(convolutions(), st.booleans())
def test_the_sketched_check_passes_a_convolutions_rule_and_no_other_gradient(case, is_hooked):
    layer, inputs = case[0].double(), case[1]
    if is_hooked:
        layer.weight.register_hook(lambda gradient: 1.001 * gradient)
    with mock.patch.object(rule_check, "_SKETCHED_ABOVE", 0):
        report = curv.analyze(layer, (inputs, normal(*layer(inputs).shape)), F.mse_loss, samples=1)
    assert report["weight"].route == ("general" if is_hooked else "fast")


def assert_convolved(layer, inputs, channels_last, fewest_channels):
    targets = normal(*layer(inputs.float()).shape)
    reference = copy.deepcopy(layer).double()
    losses = (F.mse_loss(reference(x[None]), y[None]) for x, y in zip(inputs, targets, strict=True))
    expected = torch.stack([torch.autograd.grad(loss, reference.weight)[0] for loss in losses])
    inputs = inputs.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else inputs
    batch = inputs.float(), targets.float()
    with mock.patch.multiple(conv_patches, _FEWEST_CHANNELS=fewest_channels, _FEWEST_POSITIONS=1):
        found = curv.per_example_grads(layer, batch, F.mse_loss, check=False)["weight"]
        assert curv.analyze(layer, batch, F.mse_loss, samples=1)["weight"].route == "fast"
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_same_padding_with_an_even_kernel(mode):
    assert_fast(nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(3, 1), padding_mode=mode), normal(3, 2, 6, 5))


def test_wide_convolution_on_few_positions():
    assert_fast(nn.Conv2d(16, 32, 3, padding=1, groups=2), normal(3, 16, 2, 2))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from([None, 0, -1]), st.sampled_from([3, 200]))
def test_embedding(axes, padding, vocabulary):
    indices = torch.randint(3, axes)
    indices.view(-1)[0] = 1
    assert_fast(nn.Embedding(vocabulary, 4, padding_idx=padding), indices)


def with_statistics(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer.eval()


NORMS = {
    "layer": lambda: (nn.LayerNorm(5), (3, 4, 5)),
    "layer over two axes": lambda: (nn.LayerNorm((4, 5), bias=False), (3, 4, 5)),
    "rms": lambda: (nn.RMSNorm(5), (3, 5)),
    "group": lambda: (nn.GroupNorm(2, 4), (3, 4, 2, 3)),
    "instance": lambda: (nn.InstanceNorm1d(4, affine=True), (3, 4, 5)),
    "instance, tracking": lambda: (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (3, 4, 2, 3)),
    "instance, eval": lambda: (with_statistics(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)), (3, 4, 5)),
    "batch 1d": lambda: (with_statistics(nn.BatchNorm1d(4)), (3, 4)),
    "batch 3d": lambda: (with_statistics(nn.BatchNorm3d(4)), (3, 4, 2, 2, 3)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    layer, shape = NORMS[name]()
    assert_fast(layer, normal(*shape))


def test_hugging_face_layers():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm
    from transformers.pytorch_utils import Conv1D

    assert_fast(Conv1D(3, 4), normal(3, 2, 4))
    for kind in (GemmaRMSNorm, LlamaRMSNorm, T5LayerNorm):  # these compute in float32
        assert not assert_matches(kind(4), torch.randn(3, 2, 4), rtol=1e-5, check=False)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.gain = nn.Parameter(normal(3, 4)), nn.Parameter(normal(3))

    def forward(self, x):
        return x @ self.matrix.T + self.gain * x[..., :3]


@pytest.fixture
def _own_registry(monkeypatch):
    monkeypatch.setattr(rules, "_RULES", dict(rules._RULES))


@pytest.mark.usefixtures("_own_registry")
def test_a_wrong_rule_for_a_large_matrix_is_caught_by_the_sketch():
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x.flip(-1))

    model, inputs = Wide(200, 100, bias=False).double(), normal(3, 2, 200)
    curv.register_rule(Wide)(lambda layer, x, b: {"weight": (b, x.flip(-1))})
    assert not assert_matches(model, inputs)
    curv.register_rule(Wide)(
        lambda layer, x, b: {"weight": (b, x.flip(-1) * (1 + 1e-9 * (torch.arange(200) == 7).double()))}
    )
    assert assert_matches(model, inputs) == {"weight"}


@pytest.mark.usefixtures("_own_registry")
def test_a_users_rule_gives_the_fast_route_and_a_wrong_one_is_caught():
    model, inputs = Net(lambda m, x: m.gate(x).tanh(), gate=Gate()), normal(3, 2, 4)
    assert assert_matches(model, inputs) == {"gate.matrix", "gate.gain"}
    curv.register_rule(Gate)(lambda layer, x, b: {"matrix": (b, x), "gain": (b * x[..., :3]).sum(1)})
    assert not assert_matches(model, inputs)
    curv.register_rule(Gate)(lambda layer, x, b: {"matrix": (b, x), "gain": b.sum(1)})
    assert assert_matches(model, inputs) == {"gate.gain"}
    curv.register_rule(Gate)(lambda layer, x, b: {"gain": b.sum((0, 1))})
    with pytest.raises(curv.CurvError, match=r"`gate` \(Gate\).*rule must return"):
        assert_matches(model, inputs)


def test_a_bias_summed_over_many_pixels_passes_the_rule_check():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    batch = torch.randn(16, 3, 48, 48), torch.randint(16, (16,))
    assert curv.analyze(nn.Sequential(*layers), batch, nn.CrossEntropyLoss(), params="2.bias").total.route == "fast"
