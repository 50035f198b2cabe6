"""Custom autograd Functions as fused kernels write them, against the same model in plain torch."""

import gc
import weakref

import oracle
import pytest
import torch
import torch.nn.functional as F
from loop import Net, assert_close, normal
from torch import nn

import curv


def silu_slope(x):
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def silu_with(backward, saved=lambda x: x):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved(x))
            ctx.scratch = x.clone()
            return F.silu(x)

    Fused.backward = staticmethod(lambda ctx, gradient: backward(ctx, *ctx.saved_tensors, gradient))
    return Fused.apply


def overwriting(target):
    @torch.no_grad()
    def backward(ctx, x, gradient):
        buffer = {"saved": x, "attribute": vars(ctx).pop("scratch"), "gradient": gradient}[target]
        return buffer.data.copy_(gradient * silu_slope(buffer if target == "attribute" else x))

    return silu_with(backward)


def network(activation, dtype=torch.float64):
    def forward(m, x):
        hidden = m.a(x) * m.gain
        return m.c(hidden + activation(m.b(hidden)))

    torch.manual_seed(0)
    layers = {"a": nn.Linear(3, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, 3)}
    return Net(forward, gain=normal(6), **layers).to(dtype), (normal(8, 3).to(dtype), torch.randint(3, (8,)))


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("target", ["saved", "attribute", "gradient"])
def test_a_backward_that_returns_overwritten_memory(target, as_step):
    (model, batch), (plain, _), loss = network(overwriting(target)), network(F.silu), nn.CrossEntropyLoss()
    options = {"training_step": lambda b: loss(model(b[0]), b[1])} if as_step else {"loss": loss}
    assert_close(curv.per_example_grads(model, batch, **options), oracle.per_example_grads(plain, batch, loss))
    expected = oracle.gauss_newton(plain, batch, loss)
    assert curv.analyze(model, batch, **options).total["H_fro"] == pytest.approx(float(expected.norm()))
    operator = curv.curvature(model, batch, **options)
    for _ in range(2):
        torch.testing.assert_close(operator @ torch.eye(len(expected)).double(), expected)


def test_the_graph_of_a_custom_function_is_freed_without_the_collector():
    nodes, fused = [], overwriting("saved")

    def activation(x):
        nodes.append(weakref.ref((output := fused(x)).grad_fn))
        return output

    gc.disable()
    try:
        curv.per_example_sq_norms(*network(activation), F.cross_entropy)
        assert nodes and not any(node() for node in nodes)
    finally:
        gc.enable()


WRONG = {
    "no graph": silu_with(lambda ctx, x, gradient: (gradient * silu_slope(x)).detach()),
    "saved slope": silu_with(lambda ctx, slope, gradient: gradient * slope, silu_slope),
    "detached slope": silu_with(lambda ctx, x, gradient: gradient * silu_slope(x.detach())),
    "partly detached": silu_with(lambda ctx, x, gradient: gradient * silu_slope(x.lerp(x.detach(), 0.5))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", WRONG)
def test_a_backward_without_a_right_derivative_has_no_hessian_but_a_gauss_newton_matrix(name, dtype):
    (model, batch), (plain, _) = network(WRONG[name], dtype), network(F.silu, dtype)
    with pytest.raises(curv.CurvError, match=r'backward of FusedBackward.*kind="ggn"'):
        curv.curvature(model, batch, F.cross_entropy, kind="hessian")
    expected = torch.linalg.eigvalsh(oracle.gauss_newton(plain, batch, nn.CrossEntropyLoss()))[-1]
    top = curv.curvature(model, batch, F.cross_entropy).top_eigenvalues()
    assert float(top) == pytest.approx(float(expected), rel=0.02)


def test_a_derivative_that_is_a_little_wrong_is_refused():
    activation = silu_with(lambda ctx, x, gradient: gradient * silu_slope(x.lerp(x.detach(), 0.04)))
    with pytest.raises(curv.CurvError, match="backward of FusedBackward"):
        curv.curvature(*network(activation, torch.float32), F.cross_entropy, kind="hessian")


class FastSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (60 * x).sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 60 * (60 * ctx.saved_tensors[0]).cos()


def test_a_right_derivative_that_changes_quickly_has_its_hessian():
    expected = oracle.hessian(*network(lambda x: (60 * x).sin()), nn.CrossEntropyLoss())
    operator = curv.curvature(*network(FastSine.apply), F.cross_entropy, kind="hessian")
    torch.testing.assert_close(operator @ torch.eye(len(expected)).double(), expected)


class Masking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x > 0).to(x)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("custom", "plain"),
    [(silu_with(lambda ctx, x, gradient: gradient * silu_slope(x)), F.silu), (Masking.apply, F.relu)],
)
def test_a_backward_with_a_right_derivative_has_its_hessian(custom, plain, dtype):
    expected = torch.linalg.eigvalsh(oracle.hessian(*network(plain, dtype), nn.CrossEntropyLoss()))[-1]
    top = curv.curvature(*network(custom, dtype), F.cross_entropy, kind="hessian").top_eigenvalues()
    assert float(top) == pytest.approx(float(expected), rel=0.02)


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, y):
        ctx.save_for_backward((logits.softmax(1) - F.one_hot(y, 3)) / len(y))
        return F.cross_entropy(logits, y)

    @staticmethod
    def backward(ctx, gradient):
        (slopes,) = ctx.saved_tensors
        return slopes.data.mul_(gradient.detach()), None


@pytest.mark.parametrize("extra", [0, 0.1])
def test_a_fused_loss_has_gradients_but_no_curvature(extra):
    model, batch = network(F.silu)

    def loss(logits, y, term=FusedCrossEntropy.apply):
        return term(logits, y) + extra * logits.square().mean()

    expected = oracle.per_example_grads(model, batch, lambda logits, y: loss(logits, y, F.cross_entropy))
    assert_close(curv.per_example_grads(model, batch, loss), expected)
    for kind in ("ggn", "hessian"):
        with pytest.raises(curv.CurvError, match="backward of FusedCrossEntropyBackward"):
            curv.curvature(model, batch, loss, kind=kind)
