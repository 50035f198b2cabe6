"""Each entry point gives on a device what it gives on the CPU, where the other tests hold it to the oracle."""

import contextlib
import functools
import importlib
import io
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from followed import followed
from torch import nn
from torch.utils.checkpoint import checkpoint

import autograd_lib
import curv

CPU = torch.device("cpu")
CASES = {}


def case(*variants, draws=False):
    """Adds `function(run, *variant)`, which returns numbers. Those that `draws` differ between kinds of generator."""

    def add(function):
        for variant in variants or [None]:
            name = function.__name__ + (f"-{variant}" if variant else "")
            CASES[name] = (lambda run, v=variant: function(run, v) if v else function(run)), draws
        return function

    return add


class Network(nn.Module):
    """Has layers with a rule of each form, and one on the general route."""

    def __init__(self, general=True, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.words, self.conv, self.running = nn.Embedding(7, 4), nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3)
        self.activation = nn.PReLU() if general else nn.Tanh()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(12, 6), nn.LayerNorm(6), nn.Tanh())
        self.head = nn.Linear(6, 3)

    def forward(self, ids):
        x = self.activation(self.running(self.conv(self.words(ids).mT)))
        return self.head(checkpoint(self.hidden, x, use_reentrant=False) if self.checkpointed else self.hidden(x))


class Packed(nn.Module):
    """Takes lengths, which must stay on the CPU."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 4), nn.Linear(4, 3)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), lengths, batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].sum(1))


class Run:
    """Makes the same model and data on any device."""

    def __init__(self, device, data_device, folder):
        self.device, self.data_device, self.folder = device, data_device, folder

    def model(self, kind=Network, **options):
        with CPU:
            torch.manual_seed(0)
            model = kind(**options).eval().to(self.device)
        torch.manual_seed(1)  # the initial weights were drawn on the CPU alone
        return model

    def batch(self, size=12, seed=0, device=None):
        ids = torch.randint(7, (size, 5), generator=torch.Generator().manual_seed(seed), device=CPU)
        return tuple(part.to(device or self.data_device) for part in (ids, (ids[:, 0] > 5).long()))

    def batches(self, count=2, size=12):
        return [self.batch(size, seed) for seed in range(count)]

    def step(self, model, optimizer, seed=0):
        inputs, labels = self.batch(seed=seed, device=self.device)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    def adam(self, model):
        """With moments, and an epsilon that keeps rounding out of its steps."""
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)
        self.step(model, optimizer)
        return optimizer

    def operator(self, kind, **options):
        return curv.curvature(self.model(), self.batches(size=4), F.cross_entropy, kind=kind, **options)

    def vector(self, size):
        return torch.linspace(-1, 1, size, device=CPU).to(self.device)


def statistics(report):
    names = "grad_fro", "H_l2", "H_fro", "sigma_l2", "diversity", "batch_openai", "grad_curv"
    return [[block[name] for name in names] for block in (report["conv.weight"], report["head.weight"], report.total)]


def shown(result):
    """Printing and drawing read the result's tensors too."""
    assert str(result)
    if hasattr(result, "plot"):
        result.plot().savefig(io.BytesIO(), format="raw", dpi=10)
    return result


@case("exact", "kron", "ekfac")
def analyze(run, method):
    return statistics(curv.analyze(run.model(), run.batches(), F.cross_entropy, method=method))


@case(draws=True)
def analyze_sampled(run):
    return statistics(curv.analyze(run.model(), run.batch(), F.cross_entropy, samples=2))


@case()
def saved_and_logged_report(run):
    report = curv.analyze(run.model(), run.batch(), F.cross_entropy, params=["conv.weight", "head.weight"])
    shown(report).save(run.folder / "report.npz")
    with curv.RunLog(run.folder) as log:
        log.report(0, report)
        log.scalars(0, {"loss": torch.ones((), device=run.device)})
    return statistics(curv.load_report(run.folder / "report.npz"))


@case("per_example_grads", "per_example_sq_norms", "per_example_gram", "gradient_variance")
def per_example(run, name):
    return getattr(curv, name)(run.model(), run.batch(), F.cross_entropy)


@case("per_example_sq_norms", "per_example_gram", "analyze")
def with_an_optimizer(run, name):
    model = run.model(general=False)
    result = getattr(curv, name)(model, run.batch(), F.cross_entropy, optimizer=run.adam(model))
    return statistics(result) if name == "analyze" else result


@case()
def example_scores(run):
    scores = shown(curv.example_scores(run.model(), run.batches(size=4), F.cross_entropy, damping=10))
    return scores["loss"], scores["grad_norm"], scores["self_influence"]


@case()
def influence(run):
    return curv.influence(run.model(), run.batches(size=4), F.cross_entropy, query=run.batch(2), damping=10, top=3)


@case("sources", "terms")
def compare_gradients(run, variant):
    model = run.model(general=False)

    def terms(output, labels):
        return {"a": F.cross_entropy(output, labels), "b": model.head.weight.square().sum()}

    arguments = (
        (run.batch(), terms) if variant == "terms" else (dict(zip("ab", run.batches(), strict=True)), F.cross_entropy)
    )
    found = shown(curv.compare_gradients(model, *arguments))
    return found.cosine["a", "b"], found.norm, found.variance["a"]


@case()
def along_eigenvectors(run):
    operator = run.operator("ggn", params="head.*")
    pairs = operator.eigenpairs(1, start=run.vector(operator.shape[0]))
    operator.plot_loss(pairs, [-1, 1])
    return operator.alignment(pairs), operator.loss_along(pairs, [-1, 1]).sum(), pairs.to_pandas()["value"].tolist()


@case("hessian", "ggn", "fisher", "kron", "ekfac", "diag")
def curvature(run, kind):
    operator = run.operator(kind, params=["conv.weight", "activation.weight", "head.bias"])
    vector = run.vector(operator.shape[0])
    product = operator @ vector
    assert product.device == run.device
    return product, operator.top_eigenvalues(1, tol=1e-3), operator.solve(vector, 100.0)


@case("hessian", "ggn", "kron", draws=True)
def curvature_estimates(run, kind):
    operator = run.operator(kind, params="head.*")
    density = shown(operator.density(probes=2, steps=4))
    estimates = operator.trace(products=8), operator.frobenius_norm(products=8), density.share_below(0.01)
    through_scipy = operator.to_scipy() @ run.vector(operator.shape[0]).cpu().numpy()
    return estimates, operator.diagonal(products=8).value, through_scipy.tolist()


@case(draws=True)
def max_learning_rate(run):
    model = run.model(general=False)
    options = {"kind": "hessian", "optimizer": run.adam(model), "params": "head.*"}
    operator = curv.curvature(model, run.batch(), F.cross_entropy, **options)
    return operator.max_learning_rate(tol=1e-3), operator.max_learning_rate(batch_size=4, tol=1e-3)


@case("analyze", "per_example_sq_norms", "curvature", "critical_batch")
def training_step(run, name):
    model = run.model(general=False)

    def step(batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * model(batch[0].flip(1)).square().mean()

    options = {"kind": "hessian"} if name == "curvature" else {}
    result = getattr(curv, name)(model, run.batch(), training_step=step, **options)
    if name == "curvature":
        return result @ run.vector(result.shape[0])
    return statistics(result) if name == "analyze" else result.simple if name == "critical_batch" else result


@case()
def lengths_on_the_cpu(run):
    ids, labels = run.batch(4, device=run.device)
    lengths = torch.tensor([5, 4, 4, 2], device=CPU)
    return curv.per_example_sq_norms(run.model(Packed), ((ids, lengths), labels), F.cross_entropy)


@case("batch_norm", "dropout", draws=True)
def training_mode(run, layer):
    model = run.model(general=False)
    model.hidden.append(nn.Dropout(0.2))
    model.train(layer == "batch_norm").hidden.train(layer == "dropout")
    return curv.critical_batch(model, run.batches(4, 8), F.cross_entropy, curvature_examples=8).simple


@case("sgd", "adam")
def critical_batch(run, optimizer):
    model = run.model()
    options = {"optimizer": run.adam(model)} if optimizer == "adam" else {}
    sizes = shown(curv.critical_batch(model, run.batches(4, 16), F.cross_entropy, curvature_examples=16, **options))
    return sizes.simple, sizes.noise


@case("plain", "checkpointed", "analyze_every", "sharpness_every")
def monitor(run, variant):
    model = run.model(general=False, checkpointed=variant == "checkpointed")
    optimizer = run.adam(model)
    options = {"probe": (run.batch(), F.cross_entropy), variant: 2} if variant.endswith("_every") else {}
    with curv.Monitor(model, optimizer=optimizer, logdir=run.folder, **options) as monitor:
        for seed in range(3):
            if variant == "checkpointed":  # which is measured by micro-batches
                optimizer.zero_grad()
                for inputs, targets in (run.batch(seed=2 * seed + k, device=run.device) for k in range(2)):
                    F.cross_entropy(model(inputs), targets).backward()
            else:
                run.step(model, optimizer, seed)
            monitor.step()
        monitor.load_state_dict(monitor.state_dict())
        assert not monitor.skipped_steps
        return monitor.noise_scale


@case(draws=True)
def monitor_without_rules(run):
    model = run.model(general=True)
    optimizer = run.adam(model)
    with curv.Monitor(model, optimizer=optimizer) as monitor:
        for seed in range(3):
            run.step(model, optimizer, seed)
            monitor.step()
        assert not monitor.skipped_steps
        return [torch.tensor(step["moments"], device=CPU) for step in monitor.state_dict()["window"]]


@case()
def curv_run(run):
    def train():
        model = run.model(general=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for seed in range(3):
            run.step(model, optimizer, seed)

    history = followed(run.folder, train, share=1)
    tags = "train/loss", "train/grad_norm", "total/noise_scale", "hessian/sharpness"
    return [history[tag][1][0] for tag in tags]


@case("exact", "sample", draws=True)
def rollout_snr(run, method):
    curves = curv.rollout_snr(run.model(), run.batch(), ["grpo", "maxrl"], [4, 1024], method=method, samples=8)
    return [point["snr"] for curve in curves.values() for point in curve.values()]


@case()
def gradient_snr(run):
    gradients = run.vector(24).view(6, 4).exp()
    return curv.gradient_snr(gradients), curv.gradient_snr([row.split(2) for row in gradients], unbiased=True)


@case(draws=True)
def policy_gradient_loss(run):
    inputs, labels = run.batch(device=run.device)
    logits, generator = run.model()(inputs), torch.Generator(run.device).manual_seed(0)
    loss = curv.policy_gradient_loss(logits, labels, estimator="grpo", rollouts=8, generator=generator)
    return loss, torch.autograd.grad(loss, logits)


@case()
def classic_helpers(run):
    square = run.vector(9).view(3, 3).exp()
    H, sigma = square @ square.T + square.diag().diag(), square.T @ square
    return curv.truncated_lyapunov_rho(H, sigma)[:2], curv.least_squares(H, sigma)


@case("exact", "kron")
def classic_attributes(run, method):
    model, (inputs, labels) = run.model(general=False), run.batch(device=run.device)
    autograd_lib.add_hooks(model)
    output = model(inputs)
    F.cross_entropy(output, labels).backward(retain_graph=True)
    autograd_lib.backprop_hess(output, "CrossEntropy")
    autograd_lib.compute_grad1(model)
    autograd_lib.compute_hess(model, method)
    (autograd_lib.compute_stats if method == "exact" else autograd_lib.compute_stats_factored)(model)
    autograd_lib.remove_hooks(model)
    weight = model.head.weight
    return weight.grad1, weight.hess if method == "exact" else weight.hess.expand(), weight.stats["H_l2"]


@case()
def classic_module_hook(run):
    model, backprops = run.model(general=False), []
    autograd_lib.register(model)
    with autograd_lib.module_hook(lambda layer, inputs, values: inputs is None and backprops.append(values.norm())):
        output = model(run.batch(device=run.device)[0])
        autograd_lib.backward_hessian(output)
        autograd_lib.backward_jacobian(output)
    autograd_lib.reset()
    return backprops


def numbers_in(value):
    """A list of float64 CPU tensors, from any nest of results."""
    if isinstance(value, curv.Estimate):
        value = value.value
    if isinstance(value, dict | list | tuple):
        return [each for part in (value.values() if isinstance(value, dict) else value) for each in numbers_in(part)]
    return [torch.as_tensor(value).detach().cpu().double()]


@functools.cache
def on_the_cpu(name):
    with tempfile.TemporaryDirectory() as folder:
        return numbers_in(CASES[name][0](Run(CPU, CPU, Path(folder))))


@contextlib.contextmanager
def as_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def without_float64(device):
    """Real devices keep what they have."""
    return (
        importlib.import_module("standin").without_float64() if device.type == "standin" else contextlib.nullcontext()
    )


@pytest.mark.parametrize("setting", ["as the default device", "without float64"])
@pytest.mark.parametrize("name", CASES)
def test_the_device_agrees_with_the_cpu(device, name, setting, tmp_path):
    (compute, draws), expected = CASES[name], on_the_cpu(name)
    context, data_device = (as_default, device) if setting == "as the default device" else (without_float64, CPU)
    with context(device):
        result = compute(Run(device, data_device, tmp_path))
    assert expected
    for found, wanted in zip(numbers_in(result), expected, strict=True):
        assert found.shape == wanted.shape
        assert found.isfinite().all()
        if device.type == "standin" or not draws:  # the stand-in draws as the CPU does
            assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 1e-6


def test_a_monitored_step_waits_for_the_device_no_more_often_in_a_deeper_model(device):
    if device.type != "standin":
        pytest.skip("only the stand-in counts")
    backend, inputs = importlib.import_module("standin").backend, torch.randn(8, 4).to(device)

    def waits(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))).to(device)
        with curv.Monitor(model) as monitor:
            for _ in range(4):  # the first steps also check themselves
                before = backend.waits
                model.zero_grad()
                (model(inputs) - 3).square().mean().backward()
                monitor.step()
            assert not monitor.skipped_steps
            return backend.waits - before

    assert waits(6) == waits(2)


@pytest.mark.parametrize("call", [curv.per_example_sq_norms, curv.per_example_grads])
def test_a_repeated_call_waits_no_more_often_in_a_deeper_model(device, call):
    if device.type != "standin":
        pytest.skip("only the stand-in counts")
    backend, batch = importlib.import_module("standin").backend, (torch.randn(8, 4).to(device),) * 2

    def waits(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))).to(device)
        for _ in range(2):
            before = backend.waits
            call(model, batch, nn.MSELoss())
        return backend.waits - before

    assert waits(6) == waits(2)
