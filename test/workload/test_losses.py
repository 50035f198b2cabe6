"""Losses as people write them, against the same loss written for each example."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from loop import Net, assert_close, gradients, normal
from torch import nn

import curv

WEIGHTS = torch.tensor([0.5, 1, 2, 4])


def tokens(output, y, **options):
    return F.cross_entropy(output.mT, y, reduction="none", **options)


def masked_mean(losses, mask):
    return (losses * mask).sum(1) * len(mask) / mask.sum()


def by_token(output, y):
    return masked_mean(tokens(output, y), y >= 0)


def overwriting(output, y):
    output /= 2
    return F.cross_entropy(output.mT, y)


# The user's loss, and its ℓᵢ.
CASES = {
    "flattened": (lambda o, y: F.cross_entropy(o.view(-1, 4), y.view(-1)), by_token),
    "time-first": (lambda o, y: F.cross_entropy(o.transpose(0, 1).flatten(0, 1), y.T.flatten()), by_token),
    "selected": (lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]), by_token),
    "cast": (lambda o, y: F.cross_entropy(o.float().mT, y), by_token),
    "log_softmax": (lambda o, y: F.nll_loss(o.log_softmax(-1).flatten(0, 1), y.flatten()), by_token),
    "own mean": (lambda o, y: tokens(o, y).sum() / (y >= 0).sum(), by_token),
    "by hand": (
        lambda o, y: (
            -(o.log_softmax(-1).gather(2, y.clamp_min(0)[..., None])[..., 0] * (y >= 0)).sum() / (y >= 0).sum()
        ),
        by_token,
    ),
    "shifted": (
        lambda o, y: F.cross_entropy(o[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
        lambda o, y: by_token(o[:, :-1], y[:, 1:]),
    ),
    "outer factor": (lambda o, y: 3 * F.cross_entropy(o.mT, y) + 1, lambda o, y: 3 * by_token(o, y)),
    "in place": (overwriting, lambda o, y: by_token(o / 2, y)),
    "sum": (lambda o, y: F.cross_entropy(o.mT, y, reduction="sum"), lambda o, y: tokens(o, y).sum(1)),
    "mean times n": (lambda o, y: tokens(o, y).sum(1).mean() * len(y), lambda o, y: tokens(o, y).sum(1)),
    "float32 weights": (
        lambda o, y: F.cross_entropy(o.mT, y, WEIGHTS.to(o), label_smoothing=0.1),
        lambda o, y: tokens(o, y, weight=WEIGHTS.to(o), label_smoothing=0.1).sum(1) * len(y) / WEIGHTS[y[y >= 0]].sum(),
    ),
    "huber": (lambda o, y: F.huber_loss(o, torch.ones_like(o)), lambda o, y: HUBER(o, o.detach() * 0 + 1).mean((1, 2))),
}
HUBER = nn.HuberLoss(reduction="none")


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double()
    y = torch.randint(4, (5, 3))
    y[0, 1:] = y[3, 2] = -100
    return model, (normal(5, 3, 2), y)


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_curvature(problem, name):
    (model, (x, y)), (loss, each) = problem, CASES[name]
    assert_close(curv.per_example_grads(model, (x, y), loss), oracle.per_example_grads(model, (x, y), each))
    hessian, rows = oracle.gauss_newton(model, (x, y), each), oracle.gradient_matrix(model, (x, y), each)
    sigma = rows.T.cov(correction=0)
    for data in ((x, y), [(x[:3], y[:3]), (x[3:], y[3:])]):
        total = curv.analyze(model, data, loss).total
        assert total["H_fro"] == pytest.approx(float(hessian.norm()), rel=1e-10)
        expected = (hessian @ sigma).trace() / (rows.mean(0) @ hessian @ rows.mean(0))
        assert total["batch_openai"] == pytest.approx(float(expected), rel=1e-9)


def test_a_batch_with_all_targets_ignored_adds_examples_but_no_weight(problem):
    model, (x, y) = problem
    y[3:] = -100
    loss = CASES["flattened"][0]
    cut = curv.analyze(model, [(x[3:], y[3:]), (x[:3], y[:3])], loss).total
    assert dict(cut) == pytest.approx(dict(curv.analyze(model, (x, y), loss).total), rel=1e-7)


def test_a_perfect_fit_still_tells_a_sum_from_a_mean():
    model, x = nn.Linear(2, 1).double(), normal(4, 2)
    batch = x, model(x).detach()
    reports = [curv.analyze(model, batch, lambda o, y, f=f: f((o - y) ** 2)) for f in (torch.sum, torch.mean)]
    assert [report["bias"]["H_l2"] for report in reports] == pytest.approx([2, 2])


def test_weights_that_the_loss_holds_for_each_example(problem):
    (model, batch), weights = problem, normal(5).abs()

    def each(output, y):
        return tokens(output, y).sum(1) * weights

    found = curv.per_example_grads(model, batch, lambda o, y: each(o, y).mean())
    assert_close(found, oracle.per_example_grads(model, batch, each))


@pytest.mark.parametrize("reduce", [torch.mean, lambda losses: losses])
def test_a_penalty_is_in_the_gradients_and_refused_for_curvature(problem, reduce):
    model, (x, y) = problem

    def loss(output, y, reduce=reduce):
        return reduce(tokens(output, y).sum(1)) + model[0].weight.square().sum()

    expected = gradients(model, loss(model(x), y, lambda losses: losses))
    assert_close(curv.per_example_grads(model, (x, y), loss), expected)
    with pytest.raises(curv.CurvError, match=r'`0.weight`.*kind="hessian"'):
        curv.analyze(model, (x, y), loss)


def test_focal_loss_has_gradients_and_no_gauss_newton_hessian(problem):
    model, batch = problem
    model[2].weight.data *= 10

    def focal(output, y):
        losses = tokens(output, y)
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    assert_close(curv.per_example_grads(model, batch, focal), oracle.per_example_grads(model, batch, focal))
    with pytest.raises(curv.CurvError, match=r'not convex.*kind="hessian"'):
        curv.analyze(model, batch, focal)


def test_a_fused_sum_over_the_batch_size_weights_by_examples():
    model, loss = nn.Linear(2, 2).double(), lambda o, y: F.mse_loss(o, y, reduction="sum") / len(o)
    batches = [(normal(n, length, 2), normal(n, length, 2)) for n, length in ((3, 2), (2, 5))]
    (gradient,) = torch.autograd.grad(sum(loss(model(x), y) * len(x) for x, y in batches) / 5, model.weight)
    assert curv.analyze(model, batches, loss)["weight"]["grad_fro"] == pytest.approx(float(gradient.norm()), rel=1e-10)


def test_means_with_different_divisors_weight_batches_by_examples_and_are_never_split(problem):
    model, (x, y) = problem

    def loss(output, y):
        return F.cross_entropy(output.mT, y) + output.square().mean()

    batches = [(x[:3], y[:3]), (x[3:], y[3:])]
    (gradient,) = torch.autograd.grad(sum(loss(model(x), y) * len(x) for x, y in batches) / 5, model[0].bias)
    assert curv.analyze(model, batches, loss)["0.bias"]["grad_fro"] == pytest.approx(float(gradient.norm()), rel=1e-10)
    large, options = (x.repeat(40, 9, 1), y.repeat(40, 9)), {"params": "0.bias", "samples": 1, "memory_limit": 4e5}
    assert curv.analyze(model, large, CASES["cast"][0], **options).examples == 200
    with pytest.raises(curv.CurvError, match="smaller batches"):
        curv.analyze(model, large, loss, **options)


def test_a_loss_with_float32_constants_and_scratch_tensors():
    model, batch, mixing = nn.Linear(2, 3), (torch.randn(4, 2), torch.randn(4, 3)), torch.randn(3, 3)

    def loss(output, y):
        scratch = torch.zeros(len(y), 3, dtype=y.dtype)
        scratch[torch.arange(len(y))] = torch.einsum("nc,cd->nd", [output, mixing.to(y)])
        return (scratch - y).square().sum(1)

    expected = oracle.gauss_newton(model, batch, loss).norm()
    assert curv.analyze(model, batch, loss).total["H_fro"] == pytest.approx(float(expected), rel=1e-5)


def test_a_loss_that_the_model_keeps_aside():
    def forward(m, x):
        m.aside = m.a(x).square().mean()
        return m.b(x)

    model, x, y = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), normal(8, 4), normal(8, 4)
    expected = gradients(model, (model.b(x) - y).square().mean(1) + model.a(x).square().mean(1))
    assert_close(curv.per_example_grads(model, (x, y), lambda o, y: F.mse_loss(o, y) + model.aside), expected)


@pytest.mark.parametrize("length", [3, 8])
def test_an_output_that_all_examples_share(length):
    model = Net(lambda m, x: (m.a(x), m.gain * 1), a=nn.Linear(4, 4), gain=normal(length))
    x, y = normal(8, 4), normal(8, 4)
    expected = gradients(model, (model.a(x) - y).square().mean(1) + model.gain.mean())
    assert_close(curv.per_example_grads(model, (x, y), lambda o, y: F.mse_loss(o[0], y) + o[1].mean()), expected)


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("classes", [4, 2100])
@pytest.mark.parametrize("terms", [1, 2])
def test_nll_loss_on_a_model_that_ends_in_log_softmax_is_cross_entropy(terms, classes, as_step):
    logits = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, classes)).double()
    model, batch = nn.Sequential(logits, nn.LogSoftmax(1)), (normal(3, 2), torch.tensor([0, 1, 3]))
    logits[2].requires_grad_(False)

    def loss(output, y, term=F.nll_loss):
        return term(output, y) if terms == 1 else 0.7 * term(output, y) + 0.3 * term(output, 3 - y)

    options = {"training_step": lambda b: loss(model(b[0]), b[1])} if as_step else {"loss": loss}
    expected = curv.analyze(logits, batch, lambda o, y: loss(o, y, F.cross_entropy), method="exact").total
    top = curv.curvature(model, batch, kind="ggn", **options).eigenpairs(1).values
    assert float(top) == pytest.approx(expected["H_l2"], rel=1e-6)
    assert curv.analyze(model, batch, samples=1, **options).total["grad_curv"] == pytest.approx(expected["grad_curv"])
    if classes == 4:
        assert curv.analyze(model, batch, **options).total["H_fro"] == pytest.approx(expected["H_fro"])


def soft_labels(y, classes):
    return F.one_hot(y, classes).double() * 0.9 + 0.1 / classes


FLAT_IN_LOG_PROBABILITIES = {
    "kl_div": lambda log_p, y: F.kl_div(log_p, soft_labels(y, log_p.shape[1]), reduction="batchmean"),
    "masked": lambda log_p, y: FLAT_IN_LOG_PROBABILITIES["kl_div"](log_p.masked_fill(log_p.isinf(), 0), y),
    "distillation": lambda log_p, y: F.nll_loss(log_p, y) + FLAT_IN_LOG_PROBABILITIES["kl_div"](log_p, 3 - y) / 2,
}


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("classes", [4, 2100])
@pytest.mark.parametrize("name", FLAT_IN_LOG_PROBABILITIES)
def test_a_loss_that_is_flat_in_the_models_log_probabilities_has_the_curvature_of_its_logits(name, classes, as_step):
    logits = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, classes).requires_grad_(False)).double()
    model, (x, y) = nn.Sequential(logits, nn.LogSoftmax(1)), (normal(3, 2), torch.tensor([0, 1, 3]))
    loss, rows = FLAT_IN_LOG_PROBABILITIES[name], []
    for example in x:
        p, hidden = logits(example).detach().softmax(0), logits[:2](example).detach()
        inner = (1 - hidden**2)[:, None] * torch.cat([example, example.new_ones(1)])
        jacobian = (logits[2].weight[:, :, None] * inner).flatten(1)
        rows.append(p.sqrt()[:, None] * (jacobian - p @ jacobian))
    top = float(torch.linalg.matrix_norm(torch.cat(rows), 2)) ** 2 / 3 * (1.5 if name == "distillation" else 1)

    options = {"training_step": lambda b: loss(model(b[0]), b[1])} if as_step else {"loss": loss}
    assert float(curv.curvature(model, (x, y), kind="ggn", **options).eigenpairs(1).values) == pytest.approx(top)
    expected = curv.analyze(logits, (x, y), lambda o, y: loss(o.log_softmax(1), y), samples=1).total["grad_curv"]
    assert curv.analyze(model, (x, y), samples=1, **options).total["grad_curv"] == pytest.approx(expected)
    if classes == 4:
        assert curv.analyze(model, (x, y), **options).total["H_l2"] == pytest.approx(top)


LIKELIHOODS = {
    "gather": lambda log_p, y: -log_p.gather(-1, y[..., None]).mean(),
    "index": lambda log_p, y: -log_p.flatten(0, -2)[torch.arange(y.numel()), y.flatten()].mean(),
    "one-hot": lambda log_p, y: -(log_p * F.one_hot(y, log_p.shape[-1])).sum(-1).mean(),
    "einsum": lambda log_p, y: -torch.einsum("...c,...c", log_p, F.one_hot(y, log_p.shape[-1]).double()).mean(),
    "clamped": lambda log_p, y: -log_p.clamp_min(-100).take_along_dim(y[..., None], -1).sum() / y.numel(),
    "through exp": lambda log_p, y: -log_p.exp().gather(-1, y[..., None]).log().mean(),
}


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("shape", [(5,), (5, 2)])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_negative_log_likelihood_is_cross_entropy_however_it_is_written(name, shape, as_step):
    logits = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double()
    model, batch, loss = (
        nn.Sequential(*logits, nn.LogSoftmax(-1)),
        (normal(*shape, 2), torch.randint(4, shape)),
        LIKELIHOODS[name],
    )

    def cross_entropy(output, y):
        return F.cross_entropy(output.flatten(0, -2), y.flatten())

    expected = oracle.gauss_newton(logits, batch, cross_entropy)
    options = {"training_step": lambda b: loss(model(b[0]), b[1])} if as_step else {"loss": loss}
    operator = curv.curvature(model, batch, **options)
    torch.testing.assert_close(operator @ torch.eye(len(expected)).double(), expected)
    assert curv.analyze(model, batch, **options).total["H_fro"] == pytest.approx(float(expected.norm()))
    rate = curv.curvature(logits, batch, cross_entropy).max_learning_rate(batch_size=2)
    assert operator.max_learning_rate(batch_size=2) == pytest.approx(rate)


def test_a_gathered_likelihood_draws_the_labels_that_nll_loss_does():
    model, batch = nn.Sequential(nn.Linear(2, 150), nn.LogSoftmax(1)).double(), (normal(6, 2), torch.arange(6))
    found, expected = (curv.analyze(model, batch, loss).total for loss in (LIKELIHOODS["gather"], F.nll_loss))
    assert found["H_fro"] == pytest.approx(expected["H_fro"])


def test_likelihoods_beside_other_outputs_and_within_a_wider_one():
    def loss(output, y):
        return (
            F.nll_loss(output[0][:, :2], y % 2) + F.nll_loss(output[0][:, 2:], y) - output[1][range(len(y)), y].mean()
        )

    def outputs(z):
        return torch.cat([z[:, :2].log_softmax(1), z[:, 2:5].log_softmax(1)], 1), z[:, 5:].log_softmax(1)

    layer, batch = nn.Linear(2, 8), (normal(5, 2), torch.randint(3, (5,)))
    model = Net(lambda m, x: outputs(m.a(x)), a=layer)
    expected = oracle.hessian(layer, batch, lambda z, y: loss(outputs(z), y))
    torch.testing.assert_close(curv.curvature(model, batch, loss) @ torch.eye(24).double(), expected)


def test_squared_error_takes_log_probabilities_as_any_other_output():
    model, batch = nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(1)).double(), (normal(4, 2), normal(4, 3))
    expected = oracle.gauss_newton(model, batch, nn.MSELoss()).norm()
    assert curv.analyze(model, batch, nn.MSELoss()).total["H_fro"] == pytest.approx(float(expected))


def test_a_policy_gradient_with_negative_advantages_is_not_convex_in_the_logits():
    model, batch = nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(1)), (torch.randn(4, 2), torch.tensor([1.0, -1, 2, -2]))
    with pytest.raises(curv.CurvError, match="not convex"):
        curv.analyze(model, batch, lambda log_p, advantages: -(log_p[:, 0] * advantages).mean())


@pytest.mark.parametrize("call", [curv.analyze, curv.curvature])
@pytest.mark.parametrize("last", [F.logsigmoid, torch.square, lambda z: z.softmax(1), lambda z: z.log_softmax(1)[:, 0]])
def test_a_linear_loss_after_a_curved_end_of_the_model_is_refused(last, call):
    model, batch = Net(lambda m, x: last(m.a(x)), a=nn.Linear(2, 3)), (normal(4, 2), normal(4))
    with pytest.raises(curv.CurvError, match="move what follows it into the loss"):
        call(model, batch, lambda output, _: -output.mean())


def test_a_linear_loss_of_a_linear_layer_has_no_curvature():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1), nn.Flatten(0)).double()
    total = curv.analyze(model, (normal(4, 2), normal(4)), lambda output, signs: (output * signs).mean()).total
    assert total["H_l2"] == 0 < total["grad_fro"]


def test_nll_loss_of_the_logarithm_of_probabilities_is_convex_in_them():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)).double()
    batch = torch.randn(6, 4, dtype=torch.float64), torch.randint(3, (6,))

    def loss(probabilities, y):
        return F.nll_loss(probabilities.log(), y)

    expected = oracle.gauss_newton(model, batch, loss)
    assert curv.analyze(model, batch, loss).total["H_fro"] == pytest.approx(float(expected.norm()))
    torch.testing.assert_close(curv.curvature(model, batch, loss) @ torch.eye(len(expected)).double(), expected)
