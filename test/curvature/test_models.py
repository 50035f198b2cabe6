"""`curv.curvature` on the models, losses and loaders that people really have."""

import copy
import random
import weakref

import oracle
import pytest
import torch
import torch.nn.functional as F
from operator_cases import KINDS, classifier, cut, dense, expected_matrix
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._state import random_state


def plain_hessian(value, model):
    parameters = list(model.parameters())
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters, create_graph=True)])
    rows = (torch.autograd.grad(g, parameters, retain_graph=True, materialize_grads=True) for g in gradient)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def odd_losses(model):
    held = list(model.parameters())
    return {
        "penalty": lambda out, y: F.cross_entropy(out, y) + 0.1 * sum(p.square().sum() for p in held),
        "focal": lambda out, y: ((1 - (-(ce := F.cross_entropy(out, y, reduction="none"))).exp()) ** 2 * ce).mean(),
        "contrastive": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out))),
    }


@pytest.mark.parametrize("name", ["penalty", "focal", "contrastive"])
def test_the_hessian_takes_any_loss_and_gauss_newton_points_to_it(name):
    model, (x, y), _ = classifier()
    loss, x = odd_losses(model)[name], 3 * x
    model[2].weight.data *= 5
    expected, op = plain_hessian(loss(model(x), y), model), curv.curvature(model, (x, y), loss, kind="hessian")
    if name != "contrastive":
        assert_close(dense(curv.curvature(model, cut((x, y), 4), loss, kind="hessian")), expected)
    for kind in ("ggn", "kron"):
        with pytest.raises(curv.CurvError, match='kind="hessian"'):
            curv.curvature(model, (x, y), loss, kind=kind)
    nn.init.zeros_(model[0].weight)
    assert_close(dense(op), expected)


def test_batch_norm_in_training():
    model, batch, loss = classifier()
    model.insert(1, nn.BatchNorm1d(4).double())
    for kind in ("hessian", "ggn"):
        op, expected = curv.curvature(model, batch, loss, kind=kind), expected_matrix(kind, model, batch, loss)
        assert_close(dense(op), expected)
        assert float(op.trace()) == pytest.approx(float(expected.trace()))
    assert model[1].num_batches_tracked == 0
    assert not model[1].running_mean.any()
    with pytest.raises(curv.CurvError, match="interact"):
        curv.curvature(model, batch, loss, kind="fisher")


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.first, self.inner, self.head, self.call = nn.Linear(2, 2), inner, nn.Linear(2, 3), call

    def forward(self, x):
        return self.head(self.call(self.inner, self.first(x)).mean(1))


INNER = {
    "attention": lambda: Wrapped(
        nn.TransformerEncoderLayer(2, 1, 2, dropout=0, batch_first=True, norm_first=True), lambda m, x: m(x)
    ),
    "lstm": lambda: Wrapped(nn.LSTM(2, 2, batch_first=True), lambda m, x: m(x)[0]),
    "checkpoint": lambda: Wrapped(
        nn.Linear(2, 2), lambda m, x: checkpoint(lambda h: m(h).tanh(), x, use_reentrant=False)
    ),
    "in place": lambda: Wrapped(nn.Linear(2, 2), lambda m, x: m(x).relu_()),
}


@pytest.mark.parametrize("kind", ["hessian", "ggn", "fisher", "diag"])
@pytest.mark.parametrize("name", INNER)
def test_layers_that_resist_a_second_derivative(name, kind):
    model, batch, loss = INNER[name]().eval(), (torch.randn(4, 3, 2), torch.arange(4) % 3), nn.CrossEntropyLoss()
    with sdpa_kernel(SDPBackend.MATH):
        expected = expected_matrix(kind, model, batch, loss)
    if name != "lstm":  # its fused kernel is float32 only
        model, batch = model.double(), oracle.double(batch)
    op, vectors = curv.curvature(model, batch, loss, kind=kind), torch.randn(len(expected), 2).double()
    assert_close(op @ vectors, (expected @ vectors).to(op.dtype))


class OnceTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 1 - x.tanh() ** 2
        return x.tanh()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.slope


class DetachedTanh(OnceTanh):
    @staticmethod
    def backward(ctx, grad):
        return grad.detach() * ctx.slope


class Margins(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        scores = x.flatten(1) @ self.centres.T
        return scores * nn.functional.multi_margin_loss(scores, torch.zeros(len(x)).long(), reduction="none")[:, None]


@pytest.mark.parametrize("function", [OnceTanh, DetachedTanh, None])
def test_without_a_second_derivative_the_hessian_is_refused_and_gauss_newton_is_right(function):
    model = (Wrapped(None, lambda _, x: function.apply(x)) if function else Margins()).double()
    batch, loss = (torch.randn(4, 3, 2).double(), torch.arange(4) % 3), nn.CrossEntropyLoss()
    assert_close(dense(curv.curvature(model, batch, loss)), oracle.gauss_newton(model, batch, loss))
    with pytest.raises(curv.CurvError, match="differentiated twice"):
        dense(curv.curvature(model, batch, loss, kind="hessian"))


def test_a_language_model_with_its_own_loss_and_a_tied_head():
    import transformers

    config = transformers.GPT2Config(vocab_size=5, n_positions=4, n_embd=4, n_layer=1, n_head=2, n_inner=4)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(5, (3, 4))
    names = ["transformer.wte.weight", "transformer.h.0.attn.c_attn.weight"]
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    with sdpa_kernel(SDPBackend.MATH):
        arguments = model, (tokens, labels), lambda out, y: F.cross_entropy(out.mT, y), names
        exact = oracle.gauss_newton(*arguments)
        expected = {"hessian": oracle.hessian(*arguments), "ggn": exact, "kron": exact}
    for kind, matrix in expected.items():
        found = dense(curv.curvature(model, {"input_ids": tokens, "labels": tokens}, kind=kind, params=names))
        span = slice(20 if kind == "kron" else None)  # the tied weight has no factors, and stays exact
        assert (found - matrix)[span, span].norm() < 1e-4 * matrix[span, span].norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pieces", [False, True])
def test_the_matrix_stays_while_training_goes_on(kind, pieces):
    model, (x, y), loss = classifier()
    model.insert(2, nn.Dropout(0.3))
    state, before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    op = curv.curvature(model, cut((x, y), 6) if pieces else (x, y), loss, kind=kind)
    first = dense(op)
    assert torch.equal(state, torch.get_rng_state())
    assert all(p.grad is None for p in model.parameters())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close(first, first.T)

    value = loss(model(x), y)
    if kind == "hessian" and not pieces:  # the masks are those of the user's next forward pass
        assert_close(first, plain_hessian(value, model))
    vector = first[0]
    assert_close(op @ vector, first @ vector)
    value.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    x.mul_(2)
    model[0].weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    model.eval()[0].bias.requires_grad_(False)
    assert_close(op @ vector, first @ vector)
    model.float()
    assert_close(op @ vector, first @ vector)
    assert_close(op.diagonal().value, first.diag())
    assert not (model.training or model[0].bias.requires_grad or model[0].weight.dtype == torch.float64)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_later_changes_to_attributes_and_layers_do_not_reach_it(kind):
    model, batch, loss = classifier()
    model[1] = nn.ELU(0.1)
    expected, op = expected_matrix(kind, model, batch, loss), curv.curvature(model, cut(batch, 6), loss, kind=kind)
    model[1].alpha, model[0].bias = 0.5, nn.Parameter(torch.ones(4).double())
    model[2] = head = nn.Linear(4, 3).double()
    assert_close(dense(op), expected)
    assert (model[1].alpha, model[0].bias.sum(), model[2]) == (0.5, 4, head)


@pytest.mark.parametrize("options", [{"kind": "hessian"}, {"kind": "fisher"}, {"samples": 2}])
def test_randomness_that_cannot_be_pinned_is_refused(options):
    model, batch, loss = classifier()
    draws = random.SystemRandom()
    model[1].register_forward_hook(lambda module, args, output: output * draws.random())
    with pytest.raises(curv.CurvError, match="would change between products"):
        dense(curv.curvature(model, cut(batch, 6), loss, check=False, **options))


def test_a_generator_of_the_users_own_gives_one_matrix_until_they_draw_from_it(monkeypatch):
    monkeypatch.setattr(random_state, "has_other_threads", lambda: False)  # else it is never rewound
    model, batch, loss = classifier()
    draws = random.Random(0)
    model[1].register_forward_hook(lambda module, args, output: output * draws.random())
    op = curv.curvature(model, cut(batch, 6), loss, kind="hessian", check=False)
    first = dense(op)
    assert_close(op @ first[0], first @ first[0])
    assert draws.random() == random.Random(0).random()
    with pytest.raises(curv.CurvError, match="would change between products"):
        op @ first[0]


def test_sparse_inputs_and_buffers_and_params_from_a_generator():
    model, (x, y), loss = classifier()
    expected = oracle.hessian(model, (x, y), loss)
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    data, names = [(a.to_sparse(), b) for a, b in cut((x, y), 6)], (name for name, _ in model.named_parameters())
    assert_close(dense(curv.curvature(model, data, loss, kind="hessian", params=names)), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model():
    model, batch, loss = classifier()
    op = curv.curvature(torch.jit.script(model), batch, loss, kind="hessian")
    assert_close(dense(op), oracle.hessian(model, batch, loss))


def test_a_frozen_parameter_too_large_to_copy_is_watched():
    model, batch, loss = classifier()
    model.register_parameter("table", nn.Parameter(torch.zeros(100_000), requires_grad=False))
    op = curv.curvature(model, batch, loss, memory_limit=300_000)
    assert_close(dense(op), oracle.gauss_newton(model, batch, loss))
    model.table += 1
    with pytest.raises(curv.CurvError, match="frozen parameter changed"):
        dense(op)


class Jittered(TensorDataset):
    def __init__(self, batch, draw):
        super().__init__(*batch)
        self.draw = draw

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.draw(), y


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("source", ["torch", "python", "generator"])
def test_a_loader_that_shuffles_and_augments_is_repeated_held_or_refused(source, large, monkeypatch):
    if large:
        monkeypatch.setattr("curv._planning.data._SMALL_DATA", 0)
    model, batch, loss = classifier()

    def loader():
        torch.manual_seed(1)
        dataset = Jittered(batch, random.Random(0).random if source == "python" else lambda: torch.rand(()))
        return DataLoader(dataset, 4, shuffle=True, generator=torch.Generator() if source == "generator" else None)

    expected = oracle.hessian(model, tuple(map(torch.cat, zip(*loader(), strict=True))), loss)
    if large and source != "torch":
        with pytest.raises(curv.CurvError, match=r"iter\(loader\)"):
            curv.curvature(model, loader(), loss, kind="hessian")
    op = curv.curvature(model, iter(loader()) if large and source != "torch" else loader(), loss, kind="hessian")
    for _ in range(2):
        assert_close(dense(op), expected)
        torch.rand(3)


@pytest.mark.parametrize(("kind", "check"), [*((kind, False) for kind in KINDS), ("kron", True)])
def test_a_batch_is_split_to_fit_and_few_pieces_live_at_once(kind, check):
    model, batch, loss = classifier(300)
    vector = torch.randn(39).double()
    expected = curv.curvature(model, batch, loss, kind=kind) @ vector
    sizes, storages, alive = [], [], []

    def record(module, args, output):
        sizes.append(len(output))
        if len(output) > 4:  # not the trial on a few examples
            storages.append(weakref.ref(output.untyped_storage()))
            alive.append(sum(storage() is not None for storage in storages))

    model[1].register_forward_hook(record)
    assert_close(curv.curvature(model, batch, loss, kind=kind, memory_limit=60_000, check=check) @ vector, expected)
    assert max(sizes) < 60
    assert max(alive) <= 2  # the self-check compares passes


@pytest.mark.parametrize("name", ["two divisors", "tied to the size", "sum and penalty", "unchecked coupling"])
def test_a_batch_whose_pieces_give_another_loss_is_not_split(name):
    model, (x, y), _ = classifier(300)
    weights = torch.rand(300)
    loss = {
        "two divisors": lambda out, y: F.cross_entropy(out, y, ignore_index=0) + out.square().mean(),
        "tied to the size": lambda out, y: (weights * F.cross_entropy(out, y, reduction="none")).mean(),
        "sum and penalty": lambda out, y: F.cross_entropy(out, y, reduction="sum") + 1e-4 * model[0].bias.norm(),
        "unchecked coupling": lambda out, y: F.cross_entropy(out - out.mean(0), y),
    }[name]
    with pytest.raises(curv.CurvError, match="does not let us split"):
        curv.curvature(model, (x, y), loss, kind="hessian", memory_limit=60_000, check=name != "unchecked coupling")


def test_what_cannot_fit_is_refused():
    model, batch, loss = classifier(300)
    with pytest.raises(curv.CurvError, match="memory_limit"):
        curv.curvature(model, batch, loss, memory_limit=1000)
    with pytest.raises(curv.CurvError, match="blocks up to `weight`"):
        curv.curvature(nn.Linear(2000, 3), (torch.ones(4, 2000), batch[1][:4]), loss, kind="kron", memory_limit=1e7)
    model.insert(1, nn.BatchNorm1d(4).double())
    with pytest.raises(curv.CurvError, match="does not let us split"):
        curv.curvature(model, batch, loss, kind="hessian", memory_limit=60_000)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(context, kind):
    model, batch, loss = classifier()
    expected = torch.linalg.eigvalsh(expected_matrix(kind, model, batch, loss))[-1:]
    with context():
        op = curv.curvature(model, tuple(map(torch.clone, batch)), loss, kind=kind)
        assert_close(op.top_eigenvalues(1), expected)
        assert (op @ torch.ones(39)).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(kind, autocast):
    model, (x, y), loss = classifier()
    dtype = torch.float32 if autocast else torch.bfloat16
    model, batch = model.to(dtype), (x.to(dtype), y)
    expected = torch.linalg.eigvalsh(expected_matrix(kind, model, batch, loss))[-1:]
    with torch.autocast("cpu", enabled=autocast):
        assert_close(
            curv.curvature(model, batch, loss, kind=kind).top_eigenvalues(1), expected.float(), rtol=0.03, atol=0
        )


@pytest.mark.parametrize("kind", KINDS)
def test_values_that_are_not_finite_are_refused(kind):
    model, (x, y), loss = classifier()
    x[9, 0] = torch.nan
    with pytest.raises(curv.CurvError, match="NaN"):
        dense(curv.curvature(model, cut((x, y), 4), loss, kind=kind))
