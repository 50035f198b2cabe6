"""The self-check's result is reused between calls, and never after a change that could make it wrong."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from loop import Net, assert_close, gradients, normal, sq_norms, squared_error
from torch import nn

import curv

N = 6


class Middle(nn.Module):
    centred = _centred = False

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(options={"mixing": set()})
        self.register_buffer("share", torch.zeros(()))

    def forward(self, x):
        x = x + self.share * x.roll(1, 0)
        is_centred = self.centred or self._centred or self.config.options["mixing"] or not self.training
        return x - x.mean(0) if is_centred else x


def problem():
    """`Middle` comes before the first trained layer, so the autograd graph does not show that it mixes examples."""
    model = nn.Sequential(Middle(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    return model, (normal(N, 4), normal(N, 4))


def test_a_second_call_skips_the_check_and_leaves_nothing_on_the_model():
    (model, batch), calls = problem(), []
    model.register_forward_pre_hook(lambda module, args, count=calls.append: count(len(args[0])))
    attributes = [set(vars(module)) for module in model.modules()]
    for _ in range(2):
        calls.clear()
        found = curv.per_example_sq_norms(model, batch, lambda output, y: F.mse_loss(output, y))
    assert calls == [N]
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_close(found, sq_norms(gradients(model, squared_error(model(batch[0]), batch[1]) / 4)))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


CHANGES = {
    "mode": lambda model: model.eval(),
    "attribute": lambda model: setattr(model[0], "centred", True),
    "private attribute": lambda model: setattr(model[0], "_centred", True),
    "config": lambda model: model[0].config.options["mixing"].add("centre"),
    "buffer": lambda model: model[0].share.fill_(0.5),
    "module": lambda model: model.__setitem__(0, Net(lambda m, x: x.cumsum(0))),
    "hook": lambda model: model[1].register_forward_pre_hook(lambda layer, args: args[0].cumsum(0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_model_is_checked_again(name):
    model, batch = problem()
    curv.per_example_sq_norms(model, batch, squared_error)
    CHANGES[name](model)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_a_change_of_the_loss_is_checked_again():
    model, batch = problem()

    def loss_with(axis):
        return lambda output, y: squared_error(output - output.mean(axis, keepdim=True).detach(), y)

    curv.per_example_sq_norms(model, batch, loss_with(1))
    with pytest.raises(curv.CurvError, match="couples"):
        curv.per_example_sq_norms(model, batch, loss_with(0))


@pytest.mark.parametrize("weight", [0.0, torch.zeros(())])
def test_a_loss_term_that_is_switched_on_is_checked_again(weight):
    (model, batch), args = problem(), SimpleNamespace(weight=weight)

    def loss(output, y):
        return squared_error(output - args.weight * output.mean(0).detach(), y)

    curv.per_example_sq_norms(model, batch, loss)
    args.weight = args.weight + 0.5
    with pytest.raises(curv.CurvError, match="couples"):
        curv.per_example_sq_norms(model, batch, loss)


def test_a_hook_on_all_modules_or_on_a_parameter_is_checked_again():
    model, batch = problem()
    before = curv.per_example_grads(model, batch, squared_error)["1.weight"]
    with model[1].weight.register_hook(lambda gradient: 2 * gradient):
        torch.testing.assert_close(curv.per_example_grads(model, batch, squared_error)["1.weight"], 2 * before)
    mixing = nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0].cumsum(0))
    with mixing, pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_grads(model, batch, squared_error)


def test_the_check_is_not_reused_after_a_constant_batch_or_for_another_flag():
    model = Net(lambda m, x, scaled: m.a(x / x.max() if scaled else x), a=nn.Linear(4, 4))
    x, y = normal(N, 4), normal(N, 4)
    curv.per_example_sq_norms(model, ((x, False), y), squared_error)
    curv.per_example_sq_norms(model, ((torch.ones_like(x), True), y), squared_error)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, ((x, True), y), squared_error)


def with_equal_statistics():
    """Each example has the same numbers in another order, so a statistic of the batch is that of any part."""
    values = normal(4)
    return torch.stack([values[torch.randperm(4)] for _ in range(N)])


POOLING = {
    "max": lambda x: x / x.max(),
    "range": lambda x: (x - torch.amin(x)) / (x.amax((0, 1), keepdim=True) - x.min()),
    "mean": lambda x: x - x.mean(),
    "mean of norms": lambda x: x / x.norm(dim=1).mean(dim=0),
    "as a number": lambda x: x / (1 + x.abs().max().item() / 1000),
    "by NumPy": lambda x: x * float(x.numpy().max() > 5),
    "branch": lambda x: x / 2 if (x > 5).any() else x,
    "count": lambda x: x if (x > 5).sum() == 0 else x / 2,
    "one example": lambda x: x - x[0].sum(),
    "loop": lambda x: x / max(row.max() for row in x),
}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("code", [POOLING["max"], Net(lambda m, x: x / x.max())], ids=["function", "module"])
def test_an_interaction_inside_torchscript_is_found_in_a_later_batch(code):
    traced = torch.jit.trace(code, normal(N, 4))
    model, y = Net(lambda m, x: m.a(traced(x)), a=nn.Linear(4, 4)), normal(N, 4)
    curv.per_example_sq_norms(model, (with_equal_statistics(), y), squared_error)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, (normal(N, 4), y), squared_error)


@pytest.mark.parametrize("name", POOLING)
def test_an_interaction_that_the_first_batch_hides_is_found_in_a_later_one(name):
    model, y = Net(lambda m, x: m.a(POOLING[name](x)), a=nn.Linear(4, 4)), normal(N, 4)
    first, later = with_equal_statistics(), normal(N, 4)
    if name in ("by NumPy", "branch", "count"):
        first += 10
    later[0] += 10
    curv.per_example_sq_norms(model, (first, y), squared_error)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, (later, y), squared_error)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.analyze(model, [(first, y), (later, y)], squared_error)


def test_an_outside_gate_that_becomes_nonzero_is_checked_again():
    gate = torch.zeros(4)

    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x + gate * x.roll(1, 0))

    model, batch = Mixing(4, 4).double(), (normal(N, 4), normal(N, 4))
    curv.per_example_sq_norms(model, batch, squared_error)
    gate[1] = 1
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_assertions_masked_means_and_logging_do_not_repeat_the_check():
    model, passes = nn.Linear(4, 4).double(), []

    def step(batch, log=passes.append):
        x, y, mask = batch
        assert not x.isnan().any() and x.isfinite().sum() == x.numel()
        output = model(x / x.amax(1, keepdim=True))
        loss = (squared_error(output, y) * mask).sum() / mask.sum() + output.square().mean()
        log((len(x), loss.item()))
        return loss

    def passes_of_a_second_call(check):
        for _ in range(2):
            passes.clear()
            batch = normal(N, 4), normal(N, 4), torch.rand(N)
            curv.per_example_sq_norms(model, batch, training_step=step, check=check)
        return len(passes)

    assert passes_of_a_second_call(check=True) == passes_of_a_second_call(check=False)


def test_the_check_is_not_reused_for_another_shape_or_after_an_unchecked_call():
    model = Net(lambda m, x: m.a(x.cumsum(0) if len(x) > N else x), a=nn.Linear(4, 4))
    curv.per_example_sq_norms(model, (normal(N, 4), normal(N, 4)), squared_error)
    batch = normal(8, 4), normal(8, 4)
    curv.per_example_sq_norms(model, batch, squared_error, check=False)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_an_interaction_behind_a_weight_that_was_zero_is_found_once_it_matters():
    model = Net(lambda m, x: m.a(x) + m.c(m.b(x.cumsum(0)) * m.gate), gate=torch.zeros(4), **dict.fromkeys("abc"))
    model.a, model.b, model.c = (nn.Linear(4, 4, bias=False).double() for _ in range(3))
    model.gate.requires_grad_(False)
    batch = normal(N, 4), normal(N, 4)
    curv.per_example_sq_norms(model, batch, squared_error)
    model.gate += 1
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_frozen_attention_still_uses_torchs_inference_kernel():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).requires_grad_(False)
    model = Net(lambda m, x, pad: m.a(m.b(x, src_key_padding_mask=pad).mean(1)), a=nn.Linear(4, 4), b=encoder).eval()
    inputs, y = (normal(N, 3, 4), torch.tensor([[False, False, True], [False] * 3] * (N // 2))), normal(N, 4)
    expected = gradients(model, squared_error(model(*inputs), y))
    assert_close(curv.per_example_grads(model, (inputs, y), squared_error, check=False), expected)
    step = {"training_step": lambda batch: squared_error(model(*batch[0]), batch[1]).mean()}
    assert_close(curv.per_example_grads(model, (inputs, y), **step, check=False), expected)


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, order: h[order],
        lambda h, order: torch.stack([h[k] for k in order.tolist()]),
        lambda h, order: torch.cat([h.split(1)[k] for k in order.tolist()]),
        lambda h, order: F.embedding(order, h),
        lambda h, order: F.one_hot(order).to(h) @ h,
    ],
)
def test_a_layout_that_depends_on_the_data_is_always_checked(pick):
    model = Net(lambda m, x: pick(m.a(x[(order := x[:, 0].argsort())]), order.argsort()), a=nn.Linear(4, 4))
    x, y = normal(N, 4), normal(N, 4)
    for inputs in (x[x[:, 0].argsort()], x):
        expected = sq_norms(gradients(model, squared_error(model(inputs), y)))
        assert_close(curv.per_example_sq_norms(model, (inputs, y), squared_error), expected)


def swapped_unseen(layer, x):
    """The first two examples change places around the layer, by a product, which the graph shows as no reordering."""
    swap = torch.eye(len(x), dtype=x.dtype)[[1, 0, *range(2, len(x))]]
    return swap @ layer(swap @ x)


def linear_loss(output, slopes):
    return (output * slopes).sum(1)


@pytest.mark.parametrize("residual", [0, 1e-6, 1e-12])
def test_a_fault_does_not_hide_in_examples_that_are_already_fitted(residual):
    model = Net(lambda m, x: swapped_unseen(m.a, x), a=nn.Linear(4, 4)).float()
    x, y = normal(N, 4), normal(N, 4)
    for slopes in y * torch.tensor([residual] * 2 + [1] * (N - 2))[:, None], y:
        found = curv.per_example_sq_norms(model, (x.float(), slopes.float()), linear_loss)["a.weight"]
        torch.testing.assert_close(found.double(), x.square().sum(1) * slopes.square().sum(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("exponent", range(-5, 6))
@pytest.mark.parametrize("count", range(2, 9))
def test_swapped_examples_are_detected_at_any_ratio_of_their_gradients(count, exponent):
    model, x = Net(lambda m, x: swapped_unseen(m.a, x), a=nn.Linear(4, 4)), normal(count, 4)
    slopes = torch.ones_like(x)
    slopes[0] = 2.0**exponent
    found = curv.per_example_sq_norms(model, (x, slopes), linear_loss)["a.weight"]
    torch.testing.assert_close(found, x.square().sum(1) * slopes.square().sum(1))


def test_a_fault_does_not_hide_in_outputs_that_the_first_batch_ignores():
    model = Net(lambda m, x: torch.cat([m.a(x), swapped_unseen(m.a, x)], 1), a=nn.Linear(4, 4))
    x, y = normal(N, 4), normal(N, 8)
    for slopes in y * (torch.arange(8) < 4), y:
        found = curv.per_example_sq_norms(model, (x, slopes), linear_loss)
        assert_close(found, sq_norms(gradients(model, linear_loss(model(x), slopes))))


def test_the_first_call_gives_the_same_norms_as_later_ones():
    model = Net(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    batch = normal(N, 4), normal(N, 4)
    first = curv.per_example_sq_norms(model, batch, squared_error)
    torch.testing.assert_close(curv.per_example_sq_norms(model, batch, squared_error), first, rtol=0, atol=0)


POOLED = {
    "adaptive": lambda x: F.adaptive_max_pool2d(x[None], 1)[0],
    "module": lambda x: nn.MaxPool2d(tuple(x.shape))(x[None, None])[0, 0],
    "transposed": lambda x: F.adaptive_max_pool1d(x.T[None], 1)[0].T,
    "flattened": lambda x: F.max_pool1d(x.view(1, 1, -1), x.numel())[0],
    "sliding": lambda x: F.max_pool2d(x[None], (2 * len(x) - 1, 1), 1, (len(x) - 1, 0))[0],
    "reduction": lambda x: x[None, None].amax(2)[0],
}


@pytest.mark.parametrize("name", POOLED)
def test_a_statistic_from_a_pooling_layer_is_found_after_a_batch_that_hides_it(name):
    model = Net(lambda m, x: m.a(x / POOLED[name](x.abs()).clamp(min=1)), a=nn.Linear(4, 4))
    x, y = normal(N, 4), normal(N, 4)
    curv.per_example_sq_norms(model, (x.tanh(), y), squared_error)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, (5 * x, y), squared_error)
