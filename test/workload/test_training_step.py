"""Training code as it is written: each job takes one line, with no wrapper and no copy of its loss."""

import copy
import math
import weakref

import lightning
import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
import transformers
from loop import Net, assert_close, gradients, normal
from torch import nn

import curv

N = 6


def flat(rows):
    return torch.cat([each.reshape(len(each), -1) for each in rows.values()], 1).double()


def hessian_times(value, model, vector):
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradient = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
    slope = nn.utils.parameters_to_vector([g.contiguous() for g in gradient]) @ vector
    return torch.cat([p.flatten() for p in torch.autograd.grad(slope, parameters, materialize_grads=True)])


def assert_hessian(model, batch, value, rtol=1e-9, **step):
    operator = curv.curvature(model, batch, kind="hessian", **step)
    vector = torch.linspace(-1, 1, operator.shape[0], dtype=operator.dtype).cos()
    with torch.random.fork_rng(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = hessian_times(value(), model, vector)
    assert (operator @ vector - expected).norm() <= rtol * expected.norm()


def assert_job(model, batch, losses, rtol=1e-9, **step):
    """`losses()` is the job's loss written for each example, from the same random draws."""
    with torch.random.fork_rng():
        expected = gradients(model, losses())
    assert_close(curv.per_example_grads(model, batch, **step), expected, rtol)
    rows = flat(expected)
    sizes = curv.critical_batch(model, batch, dataset_size=len(rows), curvature_examples=0, **step)
    simple = rows.var(0, correction=0).sum() / rows.mean(0).square().sum()
    assert sizes.simple.value == pytest.approx(float(simple), rel=10 * rtol)
    assert_hessian(model, batch, lambda: losses().mean(), rtol, **step)


def gauss_newton_norm(model, outputs, outer):
    """‖JᵀMJ‖_F, for the Jacobian J of the flat `outputs` and the Hessian M of `outer` in them."""
    jacobian = flat(gradients(model, outputs))
    return float((jacobian.T @ torch.autograd.functional.hessian(outer, outputs.detach()) @ jacobian).norm())


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + normal(4) / 4)

    def forward(self, x):
        return F.layer_norm(x, (4,), self.weight)


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(5, 4), nn.Embedding(N, 4), OwnNorm()
        self.qkv, self.head = nn.Linear(4, 12), nn.Linear(4, 5, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, targets):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, 2), is_causal=True)
        logits = self.head(F.dropout(x, 0.2, self.training))
        return logits, F.cross_entropy(logits.view(-1, 5), targets.view(-1), ignore_index=-1)


@pytest.mark.parametrize("training", [False, True])
def test_nanogpt(training):
    model, batch = NanoGPT().double().train(training), (torch.randint(5, (N, N)), torch.randint(5, (N, N)))
    step = {"training_step": lambda batch: model(*batch)[1]}
    assert_job(model, batch, lambda: F.cross_entropy(model(*batch)[0].mT, batch[1], reduction="none").mean(1), **step)
    report = curv.analyze(model, batch, **step)
    logits, targets = model(*batch)[0].flatten(), batch[1].flatten()
    expected = gauss_newton_norm(model, logits, lambda z: F.cross_entropy(z.view(-1, 5), targets))
    assert report.total["H_fro"] == pytest.approx(expected, rel=1e-9)
    assert report["qkv.weight"].route == "fast"


def test_batch_norm_with_mixup():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Softplus(), nn.Flatten(), nn.Linear(8, 3)).double()
    labels = torch.randint(2, (60, 16))
    loader = list(zip(normal(60, 16, 1, 3, 3) + labels[..., None, None, None], labels, strict=True))

    def step(batch):
        (x, y), share, order = batch, np.random.beta(8, 2), torch.randperm(len(batch[0]))
        output = model(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(output, y) + (1 - share) * F.cross_entropy(output, y[order])

    np.random.seed(0)
    assert_hessian(model, loader[0], lambda: step(loader[0]), training_step=step)
    found = curv.critical_batch(model, loader, training_step=step).simple.value
    rows = flat(gradients(model, map(step, loader * 3)))
    assert 1 / 1.3 < found / float(16 * rows.var(0).sum() / rows.mean(0).square().sum()) < 1.3
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_grads(model, loader[0], training_step=step)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_grads(model.eval(), loader[0], training_step=step)


class Diffusion(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.time, self.net, self.history = nn.Embedding(5, 3), nn.Linear(3, 3), []
        self.register_buffer("kept", torch.linspace(0.9, 0.1, 5))

    def predict(self, x):
        t, noise = torch.randint(5, (len(x),)), torch.randn_like(x)
        kept = self.kept[t, None]
        return self.net((kept.sqrt() * x + (1 - kept).sqrt() * noise + self.time(t)).tanh()), noise

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(*self.predict(batch))
        self.log("loss", loss)
        self.history.append(loss.detach())
        return loss


@pytest.mark.filterwarnings("error:You are trying to `self.log")
def test_a_lightning_diffusion_model_on_bare_tensors():
    model, x = Diffusion().double(), normal(N, 3)
    assert_job(model, x, lambda: F.mse_loss(*model.predict(x), reduction="none").mean(1))
    assert [curv.analyze(model, data).examples for data in (x, list(x.split(3)))] == [N, N]
    assert not model.history


class VAE(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 4), nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3))

    def outputs(self, x):
        mean, log_variance = (code := self.encoder(x)).chunk(2, 1)
        return code, self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())

    @staticmethod
    def divergence(code):
        mean, log_variance = code.chunk(2, 1)
        return -0.5 * (1 + log_variance - mean.square() - log_variance.exp())

    def training_step(self, batch):
        code, decoded = self.outputs(batch["image"])
        error = F.mse_loss(decoded, batch["image"], reduction="sum")
        return {"loss": (error + self.divergence(code).sum()) / len(code)}


def test_a_lightning_vae_whose_code_also_feeds_the_decoder():
    model, x = VAE().double(), normal(N, 3)
    batch = {"image": x, "name": list("abcdef")}

    def losses(outputs):
        return (outputs[:, 4:] - x).square().sum(1) + model.divergence(outputs[:, :4]).sum(1)

    assert_job(model, batch, lambda: losses(torch.cat(model.outputs(x), 1)))
    found, operator = curv.analyze(model, batch).total["H_fro"], curv.curvature(model, batch)
    outputs = torch.cat(model.outputs(x), 1).flatten()
    expected = gauss_newton_norm(model, outputs, lambda z: losses(z.view(N, -1)).mean())
    assert [found, float((operator @ torch.eye(operator.shape[0])).norm())] == pytest.approx([expected] * 2, rel=1e-9)


def test_a_lightning_module_whose_forward_takes_labels_keeps_that_meaning():
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 2).double()

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(self.layer(x), labels)}

        def training_step(self, batch, index):
            raise AssertionError

    model, x, y = Classifier(), normal(N, 3), torch.arange(N) % 2
    expected = gradients(model, F.cross_entropy(model.layer(x), y, reduction="none"))
    assert_close(curv.per_example_grads(model, {"x": x, "labels": y}), expected)


def language_model():
    config = transformers.GPT2Config(vocab_size=7, n_positions=4, n_embd=4, n_layer=1, n_head=2, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval()


def test_lora():
    import peft

    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model, ids = peft.get_peft_model(language_model(), config), torch.randint(7, (N, 4))

    def losses():
        return F.cross_entropy(model(input_ids=ids).logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)

    assert_job(model, {"input_ids": ids}, losses, 1e-4, training_step=lambda b: model(**b, labels=b["input_ids"]))


@pytest.mark.parametrize("joined", [False, True])
def test_dpo(joined):
    model, reference = language_model().double(), language_model().double()
    batch = {"chosen": torch.randint(7, (N, 4)), "rejected": torch.randint(7, (N, 4))}

    def margins(policy, batch):
        def score(ids):
            return policy(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None]).sum((1, 2))

        chosen, rejected = score(torch.cat([*batch.values()])).chunk(2) if joined else map(score, batch.values())
        return chosen - rejected

    def losses(batch=batch):
        with torch.no_grad():
            before = margins(reference, batch)
        return -F.logsigmoid(0.1 * (margins(model, batch) - before))

    assert_job(model, batch, losses, training_step=lambda batch: losses(batch).mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: F.cross_entropy(logits, logits.roll(1, 0).softmax(1)),
        lambda logits: F.nll_loss(logits.log_softmax(0), torch.arange(len(logits))),
        lambda logits: F.cross_entropy(logits.view(2, 12), torch.arange(2)),
    ],
    ids=["targets from a neighbour", "softmax over the examples", "two examples in a row"],
)
def test_a_single_cross_entropy_that_couples_the_examples(loss):
    model = nn.Linear(3, 6).double()
    with pytest.raises(curv.CurvError, match="couples"):
        curv.per_example_grads(model, normal(4, 3), training_step=lambda x: loss(model(x)), check=False)


def test_a_contrastive_encoder():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).double(), normal(80, 8, 3)
    loader = list(zip(x, x + normal(80, 8, 3) / 3, strict=True))

    def step(views):
        first, second = map(model, views)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    assert_hessian(model, loader[0], lambda: step(loader[0]), training_step=step)
    rows = flat(gradients(model, map(step, loader)))
    expected = float(8 * rows.var(0).sum() / rows.mean(0).square().sum())
    assert curv.critical_batch(model, loader, training_step=step).simple.value == pytest.approx(expected, rel=0.1)
    with pytest.raises(curv.CurvError, match="couples"):
        curv.per_example_grads(model, loader[0], training_step=step)


def test_a_triple_and_ragged_targets():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    batch = [normal(N, 3), [normal(1 + k % 3, 2) for k in range(N)], normal(N).abs()]

    def losses(batch=batch):
        return [
            w * (output - boxes).square().mean() for output, boxes, w in zip(model(batch[0]), *batch[1:], strict=True)
        ]

    for step in (lambda b: sum(losses(b)) / len(b[0]), lambda b: torch.stack(losses(b)).mean()):
        assert_job(model, batch, lambda: torch.stack(losses()), training_step=step)


def graphs(across=False):
    def forward(m, x, edges, graph_of):
        h = m.a(x)
        return m.head(h.new_zeros(4, 5).index_add(0, graph_of, h.index_add(0, edges[1], h[edges[0]]).tanh()))

    graph_of = torch.arange(4).repeat_interleave(torch.tensor([3, 2, 4, 3]))
    edges = (across | (graph_of[:, None] == graph_of)).nonzero().T
    return Net(forward, a=nn.Linear(3, 5), head=nn.Linear(5, 2)), (
        normal(12, 3) + 1,
        edges,
        graph_of,
        torch.arange(4) % 2,
    )


def test_packed_graphs():
    model, batch = graphs()
    step = {"training_step": lambda batch: F.cross_entropy(model(*batch[:3]), batch[3])}
    assert_job(model, batch, lambda: F.cross_entropy(model(*batch[:3]), batch[3], reduction="none"), **step)
    assert curv.analyze(model, (batch[:3], batch[3]), F.cross_entropy).total.route == "fast"
    model, batch = graphs(across=True)
    with pytest.raises(curv.CurvError, match="interact after `a`"):
        curv.per_example_grads(model, (batch[:3], batch[3]), F.cross_entropy)


@pytest.mark.parametrize("length", [3, N])
@pytest.mark.parametrize("mixing", [torch.clone, lambda h: h.cumsum(0)])
def test_outputs_with_time_first(length, mixing):
    model = Net(lambda m, x: m.b(mixing(m.a(x.transpose(0, 1)).tanh())), a=nn.Linear(2, 3), b=nn.Linear(3, 4))
    x, y = normal(N, length, 2), torch.randint(4, (N, length))

    def loss(output, y, reduction="mean"):
        return F.cross_entropy(output.flatten(0, 1), y.T.flatten(), reduction=reduction)

    expected = gradients(model, loss(model(x), y, "none").view(length, N).mean(0))
    assert_close(curv.per_example_grads(model, (x, y), loss), expected)
    assert_close(curv.per_example_grads(model, (x, y), training_step=lambda b: loss(model(b[0]), b[1])), expected)
    found = curv.analyze(model, (x, y), loss).total["H_fro"]
    assert found == pytest.approx(gauss_newton_norm(model, model(x).flatten(), lambda z: loss(z.view(length, N, 4), y)))


STEPS = {
    "sum": (lambda e, m: e.sum() / 2, lambda e, m: e.sum(1) / 2),
    "examples first": (lambda e, m: e.mean(0).sum(), lambda e, m: e.sum(1)),
    "reduced twice": (lambda e, m: e.mean()[None].mean().mean(), lambda e, m: e.mean(1)),
    "selected": (lambda e, m: e[e > 0.5].mean(), lambda e, m: (e * (e > 0.5)).sum(1) * N / (e > 0.5).sum()),
    "stacked": (lambda e, m: torch.stack([e.mean(), e.sqrt().mean()]).sum(), lambda e, m: (e + e.sqrt()).mean(1)),
    "penalty": (lambda e, m: e.mean() + m.weight.norm(), lambda e, m: e.mean(1) + m.weight.norm()),
    "weights in the loss": (lambda e, m: (e * m.bias.exp()).mean(), lambda e, m: (e * m.bias.exp()).mean(1)),
    "one for each example": (lambda e, m: e.sum(1), lambda e, m: e.sum(1)),
}


@pytest.mark.parametrize("name", STEPS)
def test_ways_to_reduce(name):
    model, (x, y), (reduce, each) = nn.Linear(3, 2).double(), (normal(N, 3), normal(N, 2)), STEPS[name]
    step = {"training_step": lambda batch: reduce((model(batch[0]) - batch[1]).square(), model)}
    assert_job(model, (x, y), lambda: each((model(x) - y).square(), model), **step)


def test_a_step_that_calls_no_module_and_one_that_takes_derivatives():
    model, x = nn.Linear(2, 1).double(), normal(N, 2)

    def residuals(x):
        x = x.detach().requires_grad_()
        u = F.linear(x, model.weight, model.bias).sin()
        return (u[:, 0] + torch.autograd.grad(u.sum(), x, create_graph=True)[0][:, 0]).square()

    assert_job(model, x, lambda: residuals(x), training_step=lambda x: residuals(x).mean())


def test_a_learned_weight_of_a_mean_is_refused_with_a_remedy_that_works():
    model, x = Net(lambda m, x: m.a(x), a=nn.Linear(3, 2), s=normal()), normal(N, 3)
    step = {"training_step": lambda x: model(x).square().mean() * model.s.exp()}
    with pytest.raises(curv.CurvError, match=r"`s` scales.*`params`"):
        curv.per_example_grads(model, x, **step)
    expected = gradients(model, model(x).square().mean(1) * model.s.exp())
    assert_close(curv.per_example_grads(model, x, params="a", **step), {k: expected[k] for k in ("a.weight", "a.bias")})


def test_a_model_that_returns_its_own_losses_has_no_gauss_newton_hessian():
    model = Net(lambda m, x: m.weight.mul(x).square().sum(1), weight=normal(3))
    with pytest.raises(curv.CurvError, match="no convex outer loss"):
        curv.analyze(model, normal(N, 3), training_step=lambda x: model(x).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda batch: 0}, r"loss\(output, targets\).*training_step=lambda batch"),
        ({"loss": F.mse_loss, "training_step": print}, "not both"),
        ({"training_step": lambda x, y: 0}, "one argument.*lambda batch"),
        ({"training_step": nn.MSELoss()}, "as `loss`"),
        ({"training_step": 3}, "must be a function"),
        ({"training_step": lambda batch: (batch[0], batch[1])}, r"\[1\].*returned a tuple"),
        ({"training_step": lambda batch: {"error": batch[0]}}, "returned a dict"),
        ({"training_step": lambda batch: batch[0].sum()}, "does not depend"),
        ({}, "training_step=lambda batch"),
    ],
)
def test_a_call_in_the_wrong_form_shows_the_right_one(options, message):
    with pytest.raises(curv.CurvError, match=message):
        curv.per_example_grads(nn.Linear(3, 2).double(), (normal(N, 3), normal(N, 2)), **options)


@pytest.mark.parametrize("as_step", [False, True])
def test_a_tiny_loss_does_not_underflow_in_float16(as_step):
    model, (x, y) = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), (torch.randn(N, 3), torch.arange(N) % 3)

    def loss(output, y):
        return 1e-9 * F.cross_entropy(output.float(), y)

    expected = oracle.gradient_matrix(model, (x, y), loss).square().sum(1)
    form = {"training_step": lambda batch: loss(model(batch[0]), batch[1])} if as_step else {"loss": loss}
    found = sum(curv.per_example_sq_norms(model.half(), (x.half(), y), **form).values())
    assert math.isclose(found.sum(), expected.sum(), rel_tol=0.01)


class SelfDistilled(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, 2), nn.Linear(3, 2).requires_grad_(False)
        self._outputs, self.history = [], {"loss": []}

    def forward(self, **inputs):
        return self.student(inputs["x"])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch

    def training_step(self, x):
        self.teacher.weight.data.mul_(0.5).add_(self.student.weight.data)
        self.teacher.bias.data = self.teacher.bias.data + 1
        loss = F.mse_loss(self(x=x), self.teacher(x))
        self._outputs.append(loss), self.history["loss"].append(1)
        return loss


def test_a_step_that_changes_weights_and_lists_starts_each_pass_afresh_and_leaves_no_trace():
    model, x = SelfDistilled().double(), normal(N, 3)
    before, (student, teacher) = copy.deepcopy(model.state_dict()), model.children()
    targets = F.linear(2 * x, teacher.weight / 2 + student.weight.detach(), teacher.bias + 1)
    assert_job(model, x, lambda: (student(2 * x) - targets).square().mean(1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model._outputs, model.history) == ([], {"loss": []})


@pytest.mark.parametrize("size", [1, 4])
def test_a_step_that_runs_the_model_on_one_chunk_at_a_time(size):
    model, x, y = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double(), normal(8, 3), normal(8, 2)

    def step(batch):
        chunks = zip(*(part.split(size) for part in batch), strict=True)
        return sum(F.mse_loss(model(x), y, reduction="sum") for x, y in chunks) / len(batch[0])

    assert_job(model, (x, y), lambda: (model(x) - y).square().sum(1), training_step=step)


def test_an_output_that_only_larger_batches_bring_into_the_loss():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)).double(), normal(5, 3)

    def losses(x):
        hidden = model[0](x)
        own = model[1:](hidden).square().sum(1)
        return own + hidden.square().sum(1) if len(x) > 2 else own

    found = curv.per_example_grads(model, x, training_step=lambda x: losses(x).mean(), check=False)
    assert_close(found, gradients(model, losses(x)))


def test_a_step_does_not_hold_the_outputs_that_its_loss_does_not_take():
    model, outputs, held = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), [], []
    model[0].register_forward_hook(lambda layer, args, output: outputs.append(weakref.ref(output)))
    model[2].register_forward_hook(lambda *_: held.append(outputs[-1]() is not None))
    curv.per_example_grads(model, torch.randn(5, 3), training_step=lambda x: model(x).square().mean(), check=False)
    assert held[0] and not held[-1]  # the trial finds out


@pytest.mark.parametrize("method", ["exact", "kron"])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_step_that_refills_a_buffer_of_its_own(padding, method):
    model, buffer = nn.Conv1d(8, 8, 3, padding=padding).double(), torch.empty(4, 8, 3, dtype=torch.float64).numpy()
    data = [(normal(4, 8, 3), normal(4, 8, 1 + 2 * padding)) for _ in range(3)]

    def step(batch):
        buffer[: len(batch[0])] = batch[0].numpy()
        return F.mse_loss(model(torch.from_numpy(buffer[: len(batch[0])])), batch[1])

    found = curv.analyze(model, data, training_step=step, method=method)["weight"]
    assert dict(found) == pytest.approx(
        dict(curv.analyze(model, data, F.mse_loss, method=method)["weight"]), nan_ok=True
    )
