"""What the Monitor writes, saves and refuses."""

import json
import math
from pathlib import Path

import pytest
import read_logs
import torch
import torch.nn.functional as F
from monitored import examples, hooks_in, logged, mlp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import curv

FIXTURE = Path(__file__).parents[1] / "fixtures" / "monitor-v1.json"


def run(model, monitor, steps):
    for step in steps:
        x, y = examples(seed=step)
        for half in (slice(4), slice(4, 8)):
            F.cross_entropy(model(x[half]), y[half]).backward()
        monitor.step()
        model.zero_grad()


def test_the_total_is_logged_at_each_measurement_and_the_parameters_at_each_tenth(tmp_path):
    model = mlp()
    with curv.Monitor(model, logdir=tmp_path, every=2) as monitor:
        run(model, monitor, range(24))
    size, layer = monitor.noise_scale, monitor.per_parameter["0.weight"]
    assert list(logged(tmp_path, "total/noise_scale")) == list(range(0, 24, 2))
    assert list(logged(tmp_path, "0=weight/noise_scale")) == [18, 22]
    for prefix, estimate in [("total", size), ("0=weight", layer)]:
        written = [logged(tmp_path, f"{prefix}/noise_scale{end}")[22] for end in ("", "_low", "_high")]
        assert written == [estimate.value, estimate.low, estimate.high]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("total/noise_scale")[-1].value == pytest.approx(size.value)


def test_wandb_gets_the_estimates_with_their_intervals(tmp_path):
    model = mlp()
    with curv.Monitor(model, logdir=tmp_path, wandb_project="trial") as monitor:
        run(model, monitor, range(3))
    *totals, layers = read_logs.wandb_rows(tmp_path)
    assert [row["step"] for row in (*totals, layers)] == [0, 1, 2, 2]
    for row, prefix, size in [
        (totals[-1], "total", monitor.noise_scale),
        (layers, "0=weight", monitor.per_parameter["0.weight"]),
    ]:
        assert [row[f"{prefix}/noise_scale{end}"] for end in ("", "_low", "_high")] == [size.value, size.low, size.high]


@pytest.mark.filterwarnings("ignore:curv.Monitor compares")
def test_a_model_with_batch_norm_gets_reports_and_sharpness_and_is_left_as_found(tmp_path):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 3))

    plain = network()
    with curv.Monitor(plain) as monitor:
        run(plain, monitor, range(3))
    model, (x, y) = network(), examples()
    options = {"probe": ((x, y), F.cross_entropy), "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    with curv.Monitor(model, logdir=tmp_path, analyze_every=2, **options) as analyzing:
        run(model, analyzing, range(3))
    mask = F.dropout(torch.ones(len(x), 4)).double()  # the analysis drew this one, and put the generator back
    assert analyzing.noise_scale == monitor.noise_scale
    assert torch.equal(model[1].running_mean, plain[1].running_mean)
    assert all(layer.training for layer in model.modules())

    report = curv.analyze(model.eval(), (x, y), F.cross_entropy)
    assert logged(tmp_path, "0=weight/H_l2")[2] == pytest.approx(report["0.weight"]["H_l2"], rel=1e-4)
    model[1] = nn.BatchNorm1d(4, track_running_stats=False).train()
    model[1].load_state_dict(plain[1].state_dict(), strict=False)
    model[3].register_forward_hook(lambda layer, inputs, output: output * mask)
    values = dict(model.double().named_parameters())

    def loss(flat):
        parts = flat.split([value.numel() for value in values.values()])
        shaped = {name: part.view_as(value) for (name, value), part in zip(values.items(), parts, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, shaped, x.double()), y)

    hessian = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(values.values()))
    top = float(torch.linalg.eigvalsh(hessian)[-1])
    assert logged(tmp_path, "hessian/sharpness")[2] == pytest.approx(top, rel=1e-3)
    assert logged(tmp_path, "hessian/max_learning_rate")[2] == pytest.approx(2 / top, rel=1e-3)
    assert list(logged(tmp_path, "0=weight/H_l2")) == [0, 2]
    assert {"hessian/density", "total/spectra"} <= set(EventAccumulator(str(tmp_path)).Reload().Tags()["images"])


def test_a_folder_that_cannot_be_written_warns(tmp_path):
    (tmp_path / "file").touch()
    model = mlp()
    with pytest.warns(UserWarning, match="could not open its logs"):
        monitor = curv.Monitor(model, logdir=tmp_path / "file" / "run")
    with monitor:
        run(model, monitor, range(3))
    assert monitor.noise_scale.resolved


def test_a_full_disk_warns_once_and_training_goes_on(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("curv._logs.run_log.FLUSH_SECONDS", 0)
    monkeypatch.setattr("curv._logs.jsonl.JsonlLogger.write", full)
    model = mlp()
    with pytest.warns(UserWarning, match="No space") as caught, curv.Monitor(model, logdir=tmp_path) as monitor:
        run(model, monitor, range(3))
    assert len(caught) == 1 and monitor.noise_scale.resolved


def test_resuming_equals_never_stopping(tmp_path):
    model = mlp()
    with curv.Monitor(model, every=2, window=3) as whole:
        run(model, whole, range(3))
        torch.save(whole.state_dict(), tmp_path / "state.pt")
        run(model, whole, range(3, 6))
    with curv.Monitor(model, every=2, window=3) as resumed:
        resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
        run(model, resumed, range(3, 6))
    assert resumed.state_dict() == whole.state_dict()
    assert resumed.noise_scale == whole.noise_scale


def test_the_first_state_format_opens():
    with curv.Monitor(nn.Linear(2, 1)) as monitor:
        monitor.load_state_dict(json.loads(FIXTURE.read_text()))
    assert monitor.noise_scale.value == pytest.approx(24 / 6)
    assert monitor.noise_scale_tokens.value == pytest.approx(40)
    assert (monitor.covered_share, monitor.skipped_steps, list(monitor.left_out)) == (0.75, 1, ["bias"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade"),
        ({"version": None}, "not written by curv"),
        ({"window": [{"moments": [1]}]}, "damaged"),
        ({"steps": None}, "damaged"),
        ({"parameters": ["a", "b"]}, "other parameters"),
        ({"preconditioned": True}, "other coordinates"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, cause):
    with curv.Monitor(nn.Linear(2, 1)) as monitor:
        before = monitor.state_dict()
        with pytest.raises(curv.CurvError, match=cause):
            monitor.load_state_dict(json.loads(FIXTURE.read_text()) | change)
        assert monitor.state_dict() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": 0}, "every"),
        ({"window": 2.5}, "window"),
        ({"params": "nothing"}, "matches no"),
        ({"wandb_project": "a"}, "logdir"),
        ({"analyze_every": 5, "logdir": "unused"}, "probe"),
        ({"probe": examples()}, r"\(batch, loss\)"),
        ({"scaler": 2.0}, "GradScaler"),
        ({"optimizer": torch.optim.Adam(mlp().parameters())}, "does not hold"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    model = mlp()
    with pytest.raises(curv.CurvError, match=cause):
        curv.Monitor(model, **options)
    assert not hooks_in(model)


def test_what_is_not_a_model_is_refused():
    with pytest.raises(curv.CurvError, match="not a SGD"):
        curv.Monitor(torch.optim.SGD(mlp().parameters()))


def test_skipped_steps_are_logged_even_if_none_is_measured(tmp_path):
    with pytest.warns(UserWarning, match="no backward pass"), curv.Monitor(mlp(), logdir=tmp_path) as monitor:
        monitor.step()
        monitor.step()
    assert logged(tmp_path, "total/skipped_steps") == {0: 1, 1: 2}


def test_no_hook_outlasts_an_exception_or_stays_in_an_unmeasured_step():
    model = mlp()
    with pytest.raises(RuntimeError, match="shapes"), curv.Monitor(model, every=2) as monitor:
        assert math.isnan(monitor.noise_scale.value) and not monitor.per_parameter
        run(model, monitor, [0])
        assert not hooks_in(model)
        run(model, monitor, [1])
        model(torch.ones(2, 2))
    assert not hooks_in(model)
    with pytest.raises(curv.CurvError, match="closed"):
        monitor.step()
