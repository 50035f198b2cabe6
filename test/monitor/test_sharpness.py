"""The Monitor's sharpness, against the dense float64 Hessian of the same loss."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from monitored import LanguageModel, examples, logged, sequences
from torch import nn
from torch.nn.utils import parameters_to_vector

import curv

pytestmark = pytest.mark.filterwarnings("error:curv.Monitor")


def dense_hessian(model, loss_of):
    """Of `loss_of(a float64 copy of the model)`."""
    twin = copy.deepcopy(model).double()
    parameters = list(twin.parameters())
    slope = parameters_to_vector(torch.autograd.grad(loss_of(twin), parameters, create_graph=True))
    rows = [torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True) for entry in slope]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def top(matrix):
    return float(torch.linalg.eigvalsh(matrix)[-1])


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


def loss_on(model, batch=None):
    x, y = batch or examples()
    return F.cross_entropy(model(x.to(next(model.parameters()).dtype)), y)


def test_it_is_of_the_training_mode_loss_and_changes_nothing(tmp_path):
    model = network()
    plain, hessian = copy.deepcopy(model), dense_hessian(model, loss_on)
    loss_on(plain).backward()
    optimizer, random = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.get_rng_state()
    with curv.Monitor(model, logdir=tmp_path, every=1000, sharpness_every=1, optimizer=optimizer) as monitor:
        monitor.load_state_dict(monitor.state_dict() | {"steps": 1})
        loss_on(model).backward()
        monitor.step()
    assert monitor.sharpness == pytest.approx(top(hessian), rel=0.01)
    assert logged(tmp_path, "hessian/max_learning_rate") == {1: pytest.approx(2 * 1.9 / top(hessian), rel=0.01)}
    share = float(torch.linalg.eigh(hessian).eigenvectors[:24, -1].square().sum())
    assert logged(tmp_path, "0/sharpness_share") == {1: pytest.approx(share, abs=0.03)}
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    assert all(map(torch.equal, model.buffers(), plain.buffers())) and torch.equal(random, torch.get_rng_state())


def test_accumulation_loss_scaling_and_adam_in_a_step_that_also_measures_noise():
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    optimizer, scaler = torch.optim.Adam(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=64)
    loss_on(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    hessian = dense_hessian(model, loss_on)
    moments = parameters_to_vector(optimizer.state[p]["exp_avg_sq"] for p in model.parameters()).double() / 0.001
    root = (moments.sqrt() + 1e-8).rsqrt()
    found = []
    for period in (1, None):
        with curv.Monitor(model, sharpness_every=period, optimizer=optimizer, scaler=scaler) as monitor:
            for _ in range(3):
                scaler.scale(loss_on(model) / 3).backward()
            monitor.step()
        optimizer.zero_grad()
        found.append(monitor)
    assert found[0].sharpness == pytest.approx(top(hessian), rel=0.01)
    assert found[0].max_learning_rate == pytest.approx(38 / top(root[:, None] * hessian * root), rel=0.01)
    assert found[0].preconditioned_sharpness == pytest.approx(top(root[:, None] * hessian * root), rel=0.01)
    assert found[0].noise_scale.value == pytest.approx(found[1].noise_scale.value, rel=1e-5)
    assert math.isnan(found[1].sharpness)


@pytest.mark.parametrize("is_given", [False, True])
def test_float16_derivatives_do_not_underflow_under_a_scaler(is_given):
    model, scaler = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)), torch.amp.GradScaler("cpu")
    expected = 1e-6 * top(dense_hessian(model, loss_on))
    with curv.Monitor(model, sharpness_every=1, scaler=scaler if is_given else None) as monitor:
        with torch.autocast("cpu", torch.float16):
            loss = 1e-6 * loss_on(model)
        scaler.scale(loss).backward()
        monitor.step()
    assert monitor.sharpness == pytest.approx(expected, rel=0.02)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, 8)

    def forward(self, x):
        tokens = self.project(x).view(-1, 1, 2, 4)
        return F.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


def test_fused_attention_under_the_compiler():
    model = Attention()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = top(dense_hessian(model, loss_on))
    compiled = torch.compile(model, backend="aot_eager")
    with curv.Monitor(compiled, every=5, sharpness_every=2, eager=True) as monitor:
        for _ in range(3):
            loss_on(compiled).backward()
            monitor.step()
            model.zero_grad()
    assert monitor.sharpness == pytest.approx(expected, rel=0.01)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_pass_whose_gradients_were_thrown_away_does_not_count():
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    expected = top(dense_hessian(model, loss_on))
    with curv.Monitor(model, sharpness_every=1) as monitor:
        (100 * loss_on(model)).backward()
        model.zero_grad()
        loss_on(model).backward()
        monitor.step()
    assert monitor.sharpness == pytest.approx(expected, rel=0.01)


def test_a_search_that_does_not_converge_gives_no_value(monkeypatch):
    monkeypatch.setattr("curv._monitor.sharpness._MAX_PRODUCTS", 2)
    model = network()
    with pytest.warns(UserWarning, match="not converged"), curv.Monitor(model, sharpness_every=1) as monitor:
        loss_on(model).backward()
        monitor.step()
    assert math.isnan(monitor.sharpness)


def test_a_failure_warns_once_and_training_goes_on(monkeypatch):
    def exhausted(*args, **options):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr("curv._monitor.sharpness.lanczos", exhausted)
    model, (ids, targets) = LanguageModel(), sequences()
    with pytest.warns(UserWarning, match="out of memory") as caught, curv.Monitor(model, sharpness_every=1) as monitor:
        for _ in range(2):
            model.zero_grad()
            F.cross_entropy(model(ids), targets).backward()
            monitor.step()
    assert sum("sharpness" in str(each.message) for each in caught) == 1
    assert math.isnan(monitor.sharpness) and model.words.weight.grad.any()


@pytest.mark.parametrize("options", [{"sharpness_every": 0}, {"sharpness_every": "often"}, {"every": "Auto"}])
def test_periods_are_checked(options):
    with pytest.raises(curv.CurvError, match=next(iter(options))):
        curv.Monitor(network(), **options)


def test_attention_keeps_its_fused_kernel_and_the_sharpness_is_still_that_of_the_plain_form():
    model, x = nn.TransformerEncoderLayer(8, 2, 8, 0, F.gelu, batch_first=True), torch.randn(4, 5, 8)

    def loss(batch):
        return (model(batch) - batch.flip(1)).square().mean()

    expected = torch.autograd.grad(loss(x), list(model.parameters()))
    top = curv.curvature(model, x, training_step=loss, kind="hessian").top_eigenvalues(1)
    with curv.Monitor(model, every=100, sharpness_every=1) as monitor:
        loss(x).backward()
        monitor.step()
    assert all(map(torch.equal, expected, (parameter.grad for parameter in model.parameters())))
    assert monitor.sharpness == pytest.approx(float(top), rel=0.01)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_both_sharpnesses_are_those_of_curvature(tmp_path, kind):
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    optimizer = kind(model.parameters(), 1e-3, weight_decay=0.1)
    loss_on(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    with curv.Monitor(model, logdir=tmp_path, sharpness_every=1, optimizer=optimizer) as monitor:
        loss_on(model).backward()
        monitor.step()
    for name, given in {"sharpness": None, "preconditioned_sharpness": optimizer}.items():
        operator = curv.curvature(model, examples(), F.cross_entropy, kind="hessian", optimizer=given)
        assert getattr(monitor, name) == pytest.approx(float(operator.top_eigenvalues(1)), rel=0.01)
        assert logged(tmp_path, f"hessian/{name}") == {0: getattr(monitor, name)}
