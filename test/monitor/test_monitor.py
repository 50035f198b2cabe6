"""The Monitor's numbers, in the loops and on the models that people train."""

import copy
import gc
import io
import math
import weakref

import monitored
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monitored import LanguageModel, examples, gradients, mlp, noise_scale, sequences
from torch import nn

import curv

pytestmark = pytest.mark.filterwarnings("error:curv.Monitor")


def one_step(model, batch, cuts=None, loss=F.cross_entropy, **options):
    x, y = batch
    with curv.Monitor(model, **options) as monitor:
        for inputs, targets in zip(x.split(cuts or len(x)), y.split(cuts or len(x)), strict=True):
            (loss(model(inputs), targets) * len(inputs) / len(x)).backward()
        monitor.step()
    return monitor


def test_the_estimates_as_a_data_frame():
    monitor = one_step(mlp(), examples())
    frame = monitor.to_pandas()
    assert list(frame.index) == [*monitor.per_parameter, "total"]
    assert frame.loc["total", "noise_scale"] == monitor.noise_scale.value


def near(value, rel=1e-4):
    return pytest.approx(value, rel=rel)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.sampled_from(["mean", "sum"]))
def test_any_split_summed_or_averaged_gives_the_sample_variance_over_the_squared_mean(cuts, reduction):
    model, (x, y) = mlp().double(), examples(sum(cuts))
    rows = gradients(model, (x, y))
    with curv.Monitor(model) as monitor:
        for inputs, targets in zip(x.double().split(cuts), y.split(cuts), strict=True):
            total = F.cross_entropy(model(inputs), targets, reduction="sum")
            (total if reduction == "sum" else total / len(x)).backward()
        monitor.step()
    assert monitor.noise_scale.value == near(noise_scale(rows), 1e-9)
    assert monitor.per_parameter["3.weight"].value == near(noise_scale(rows["3.weight"]), 1e-9)
    assert (list(monitor.per_parameter), monitor.covered_share) == (list(rows), 1)


@pytest.mark.parametrize("cuts", [8, [3, 4, 1]])
def test_tied_weights_and_positions(cuts):
    rows = gradients(LanguageModel(), sequences())
    monitor = one_step(LanguageModel(), sequences(), cuts)
    assert {name: each.value for name, each in monitor.per_parameter.items()} == {
        name: near(noise_scale(each)) for name, each in rows.items()
    }
    assert monitor.noise_scale_tokens.value == near(8 * noise_scale(rows))


@pytest.mark.parametrize("length", [3, 40], ids=["short", "long"])
def test_linear_layers_on_sequences(length):
    layers = nn.Linear(9, 12), nn.Tanh(), nn.Linear(12, 10, bias=False), nn.Flatten(), nn.Linear(10 * length, 4)
    model, batch = nn.Sequential(*layers), (torch.randn(7, length, 9) + 1, torch.zeros(7).long())
    rows = gradients(model, batch)
    monitor = one_step(model.double(), (batch[0].double(), batch[1]))
    assert {name: each.value for name, each in monitor.per_parameter.items()} == {
        name: near(noise_scale(each), 1e-9) for name, each in rows.items()
    }


def test_convolutions_and_sparse_embeddings():
    model = nn.Sequential(
        nn.Embedding(3, 4, sparse=True), nn.Conv1d(8, 4, 2), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 6)
    ).eval()
    batch = sequences(6)[0], torch.zeros(6, dtype=torch.long)
    expected = noise_scale(gradients(model, batch))
    assert one_step(model, batch, 3).noise_scale.value == near(expected)


def train(model, monitor=None, steps=4, optimizer=None, before_step=None):
    """Returns each step's per-example gradients."""
    optimizer, rows = optimizer or torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(steps):
        x, y = examples(seed=step)
        twin = mlp()
        twin.load_state_dict(model.state_dict())
        rows.append(gradients(twin, (x, y)))
        if before_step:
            before_step(rows[-1])
        for half in (slice(4), slice(4, 8)):
            F.cross_entropy(model(x[half]), y[half]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if monitor:
            monitor.step()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return rows


@pytest.mark.parametrize(("every", "window", "used"), [(1, 100, range(6)), (2, 100, [0, 2, 4]), (1, 2, [4, 5])])
def test_the_window_averages_before_it_divides_and_clipping_does_not_matter(every, window, used):
    model = mlp()
    with curv.Monitor(model, every=every, window=window) as monitor:
        rows = train(model, monitor, 6)
    assert monitor.noise_scale.value == near(noise_scale(*(rows[step] for step in used)))


def test_intervals_cover_a_known_noise_scale():
    model, covered = nn.Linear(10, 1, bias=False), 0
    for _ in range(40):
        with curv.Monitor(model) as monitor:
            for _ in range(15):
                model(0.5 + torch.randn(16, 10)).mean().backward()
                monitor.step()
                model.zero_grad()
        size = monitor.noise_scale
        assert size.resolved and size.high < 2.5 * size.low
        covered += size.low <= 4 <= size.high
    assert covered >= 36


def test_adams_coordinates():
    model = mlp()
    adam = torch.optim.Adam(model.parameters(), lr=0.01)

    def precondition(rows):
        for name, value in model.named_parameters():
            if state := adam.state.get(value):
                moment = state["exp_avg_sq"].double() / (1 - 0.999 ** float(state["step"]))
                rows[name] /= (moment.sqrt().flatten() + 1e-8).sqrt()

    with curv.Monitor(model, optimizer=adam) as monitor:
        rows = train(model, monitor, optimizer=adam, before_step=precondition)
    assert monitor.noise_scale.value == near(noise_scale(*rows[1:]))
    assert monitor.skipped_steps == 1


def test_a_subset_is_labelled_as_one(tmp_path):
    rows = gradients(mlp(), examples())
    monitor = one_step(mlp(), examples(), params="1", logdir=tmp_path)
    expected = near(noise_scale({name: rows[name] for name in ("1.weight", "1.bias")}))
    assert monitored.logged(tmp_path, "subset/noise_scale") == {0: expected}
    assert not monitored.logged(tmp_path, "total/noise_scale")
    assert "params='1'" in repr(monitor) and "params='1'" in str(monitor.noise_scale)


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_and_dropout_masks_are_bit_identical(autocast):
    def run(watched):
        model, (x, y) = LanguageModel(), sequences()
        model.block.append(nn.Dropout(0.3))
        monitor = curv.Monitor(model, probe=((x, y), F.cross_entropy)) if watched else None
        for _ in range(2):
            model.zero_grad()
            for half in (slice(4), slice(4, 8)):
                with torch.autocast("cpu", enabled=autocast):
                    loss = F.cross_entropy(model(x[half]), y[half])
                loss.backward()
            if monitor:
                monitor.step()
                assert monitor.covered_share == 1
        if monitor:
            monitor.close()
        return [value.grad for value in model.parameters()]

    assert all(map(torch.equal, run(True), run(False)))


def test_dropout_counts_as_noise():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(20, 1, bias=False))
    torch.manual_seed(1)
    rows = F.dropout(torch.ones(8, 20), 0.5).double()
    torch.manual_seed(1)
    monitor = one_step(model, (torch.ones(8, 20), torch.ones(8)), loss=lambda output, _: output.mean())
    assert monitor.noise_scale.value == near(noise_scale(rows))


def test_the_scaler_is_undone_and_overflows_are_counted():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_factor=8.0, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with curv.Monitor(model, scaler=scaler) as monitor:
        for seed in range(3):
            x, y = examples(seed=seed)
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss * (1e9 if seed == 2 else 1)).backward()
            scaler.unscale_(optimizer)
            monitor.step()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    expected = noise_scale(*(gradients(mlp(), examples(seed=seed)) for seed in range(2)))
    assert (monitor.noise_scale.value, monitor.skipped_steps) == (near(expected, 0.02), 1)


def test_passes_that_do_not_train_are_ignored():
    model, (x, y), (other, labels) = mlp(), examples(), examples(5, seed=1)
    with curv.Monitor(model) as monitor:
        F.cross_entropy(model(other), labels).backward()
        model.zero_grad()
        F.cross_entropy(model(x[:4]), y[:4]).backward()
        with torch.inference_mode():
            model(other)
        torch.autograd.grad(model(other).sum(), list(model.parameters()))
        torch.autograd.grad(model(other), model[0].weight, torch.ones(2, 5, 3), is_grads_batched=True)
        curv.per_example_grads(model, (other, labels), F.cross_entropy)
        for twin in (copy.deepcopy(model), pickled(model)):
            twin(other).sum().backward()
        loss = F.cross_entropy(model(x[4:]), y[4:])
        model(other)
        loss.backward()
        monitor.step()
    assert monitor.noise_scale.value == near(noise_scale(gradients(mlp(), (x, y))))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_two_forward_passes_may_share_a_backward_pass():
    model, (x, y) = LanguageModel(), sequences()
    with pytest.warns(UserWarning, match="several calls"), curv.Monitor(model) as monitor:
        F.cross_entropy(torch.cat([model(part) for part in x.split([1, 4, 3])]), y).backward()
        monitor.step()
    assert monitor.noise_scale.value == near(noise_scale(gradients(LanguageModel(), (x, y))))


class Siamese(nn.Sequential):
    def forward(self, x):
        return self[0](x) - self[0](1 - x)


def test_siamese_calls_are_found_to_share_their_examples():
    pair, (x, y) = Siamese(mlp()), examples()
    with curv.Monitor(pair[0]) as monitor:
        F.cross_entropy(pair(x), y).backward()
        monitor.step()
    expected = near(noise_scale(gradients(pair, (x, y))))
    assert monitor.noise_scale.value == expected
    assert one_step(pair, (x, y)).noise_scale.value == expected


def test_batch_norm_in_training_uses_micro_batches_where_there_are_several():
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3))
    expected = noise_scale(gradients(model, examples(24), size=8), size=8)
    with pytest.warns(UserWarning, match=r"micro-batches.*`1` \(BatchNorm1d\)"):
        assert one_step(model, examples(24), 8).noise_scale.value == near(expected)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.reused, self.flat, self.last = nn.Linear(5, 5, bias=False), nn.Linear(1, 1), nn.Linear(5, 3)
        self.bare = nn.Parameter(torch.ones(5))

    def forward(self, x):
        x = F.linear(self.reused(x).tanh(), self.reused.weight) * self.bare
        return self.last(self.flat(x.reshape(-1, 1)).view_as(x))


def test_micro_batches_of_one_example_cover_everything():
    model, (x, y) = Awkward().double(), examples()
    expected = noise_scale(gradients(model, (x, y)))
    assert one_step(model, (x.double(), y), 1).noise_scale.value == near(expected)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(1, 1), nn.Linear(5, 3)

    def forward(self, x):
        return self.last(self.inner(x.T[..., None])[..., 0].T)


@pytest.mark.parametrize("probe", [False, True])
def test_a_wrong_axis_that_the_shapes_hide_is_found(probe):
    model, batch = TimeFirst().double(), (examples(5)[0].double(), examples(5)[1])
    expected = {name: near(noise_scale(rows)) for name, rows in gradients(model, batch).items()}
    monitor = one_step(model, batch, probe=(batch, F.cross_entropy) if probe else None)
    assert {name: each.value for name, each in monitor.per_parameter.items()} == expected


class Recurrent(nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.first, self.cell, self.transposes = nn.Linear(5, 4), nn.GRU(4, 3), transposes

    def forward(self, x):
        x = self.first(x)
        return self.cell(x.transpose(0, 1))[0][-1] if self.transposes else self.cell(x)[0]


@pytest.mark.parametrize("build", [lambda: Recurrent(False), lambda: nn.TransformerEncoderLayer(5, 1, 4)])
def test_time_steps_do_not_pass_for_examples(build):
    with pytest.warns(UserWarning, match="batch_first=True"):
        monitor = one_step(build(), [torch.randn(6, 4, 5)] * 2, loss=lambda output, _: output.square().mean())
    assert math.isnan(monitor.noise_scale.value)


@pytest.mark.parametrize("length", [3, 8])
def test_a_model_may_put_time_first_inside(length):
    model, batch = Recurrent(True), (1 + 0.3 * torch.randn(8, length, 5), examples()[1])
    expected = noise_scale(gradients(model, batch)["first.weight"])
    monitor = one_step(model, batch)
    assert (monitor.per_parameter["first.weight"].value, monitor.left_out) == (near(expected), {})


def test_a_probe_finds_examples_that_interact():
    model = mlp()
    model[0].register_forward_hook(lambda layer, inputs, output: output + output.mean(0))
    expected = noise_scale(gradients(model, examples(), size=4), size=4)
    with pytest.warns(UserWarning, match="interact"):
        monitor = one_step(model, examples(), 4, probe=(examples(), F.cross_entropy))
    assert monitor.noise_scale.value == near(expected)


def two_backward_passes(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def stale_gradient(model, x):
    for value in model.parameters():
        value.grad = torch.ones_like(value)
    for half in x.chunk(2):
        model(half).sum().backward()


def failed_backward(model, x):
    x.requires_grad_().register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    model(x.detach()).sum().backward()


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (two_backward_passes, "several backward passes"),
        (stale_gradient, "zero_grad"),
        (failed_backward, "half-way"),
        (lambda model, x: model.forward(x).sum().backward(), "through a call of the model"),
        (lambda model, x: model(x[:1]).sum().backward(), "two examples"),
    ],
)
def test_a_step_that_cannot_be_measured_says_why_and_spoils_no_other(loop, reason):
    model, (x, y) = mlp(), examples()
    with curv.Monitor(model) as monitor:
        loop(model, x.clone())
        with pytest.warns(UserWarning, match=reason):
            monitor.step()
        assert reason in monitor.noise_scale.reason
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        monitor.step()
    assert monitor.noise_scale.value == near(noise_scale(gradients(mlp(), (x, y))))


def test_unfreezing_restarts_the_window_with_the_new_parameters():
    model = mlp()
    model[0].requires_grad_(False)
    with curv.Monitor(model) as monitor:
        train(model, monitor, 2)
        model[0].requires_grad_()
        rows = train(model, monitor, 3)
    assert monitor.noise_scale.value == near(noise_scale(*rows[1:]))


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_compiled_model_is_measured_eagerly_if_asked_and_stays_compiled_otherwise(given):
    torch.compiler.reset()
    model, (x, y), runs = mlp(), examples(), []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(x)
    with curv.Monitor(compiled if given == "wrapper" else model, every=2, eager=True) as monitor:
        for _ in range(5):
            model.zero_grad()
            F.cross_entropy(compiled(x), y).backward()
            monitor.step()
    compiled(x)
    assert (len(runs), monitor.skipped_steps) == (4, 0)
    assert monitor.per_parameter["0.weight"].value == near(noise_scale(gradients(mlp(), (x, y))["0.weight"]))


def test_other_compiled_code_stays_compiled():
    model, runs = mlp(), []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    with curv.Monitor(model) as monitor:
        double(torch.ones(2))
        train(model, monitor, 1)
    assert runs


def test_an_abandoned_monitor_goes_with_its_model_and_leaves_torch_as_it_was():
    def patched():
        return torch.autograd._engine_run_backward, dict(vars(torch.Tensor)), torch.amp.GradScaler.scale

    gc.collect()
    before, model = patched(), mlp()
    curv.Monitor(model, sharpness_every=1)
    assert patched() != before
    model = weakref.ref(model)
    gc.collect()
    assert model() is None and patched() == before


@pytest.mark.parametrize("set_to_none", [False, True])
def test_float32_norms_do_not_drift_where_the_examples_nearly_agree(set_to_none):
    model, x = nn.Linear(512, 256, bias=False), torch.randn(512) + 0.01 * torch.randn(64, 512)
    backprops = 2 * (x.double() @ model.weight.detach().double().T)
    expected = (backprops[:, :, None] * x.double()[:, None]).var(0).sum()
    with curv.Monitor(model) as monitor:
        for _ in range(2):
            model.zero_grad(set_to_none)
            model(x).square().sum(1).mean().backward()
            monitor.step()
    assert monitor.state_dict()["window"][1]["moments"][0][1] == pytest.approx(float(expected), rel=5e-3)
