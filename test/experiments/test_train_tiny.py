import os
import shlex
import socket
import subprocess
import sys

import pandas as pd
import pytest
import read_logs
import torch
import torch.nn.functional as F

import curv
from curv_experiments import train_tiny
from curv_experiments.autograd_check import check_report
from curv_experiments.digits import load_digits
from curv_experiments.tiny_training import TRUST_REGION, Training, build_model

SMALL = "--stats_steps 2 --stats_batch_size 8"


def run(folder, flags):
    train_tiny.main(["--logdir", str(folder), *flags.split()])
    return read_logs.frame(folder)


def numbers(frame):
    return frame.drop(columns=frame.filter(regex="^time/|wall_time").columns)


def test_the_default_training_passes_88_percent(tmp_path):
    frame = run(tmp_path, "--skip_stats 1")
    assert list(frame.index) == list(range(0, 32001, 640))
    assert frame["val_accuracy"].iloc[-1] > 0.88
    assert frame.filter(like="H_l2").empty


def test_a_run_logs_every_block_and_repeats_without_overwriting(tmp_path, capsys):
    first = run(tmp_path / "a b", SMALL)
    events = read_logs.events(tmp_path / "a b")
    for prefix in ["total", *(f"{layer}_{kind}" for layer in range(4) for kind in ("weight", "bias"))]:
        assert [event.step for event in events.Scalars(f"{prefix}/rho")] == [0, 640]
        assert len(events.Images(f"{prefix}/spectra")) == 2
        assert [len(events.Histograms(f"{prefix}/{kind}")) for kind in ("hess", "sigma", "lyap")] == [2, 2, 2]
    assert curv.load_report(tmp_path / "a b/report.npz").total["H_l2"] == first["total/H_l2"][640]

    pd.testing.assert_frame_equal(run(tmp_path / "a b", SMALL), first)
    pd.testing.assert_frame_equal(numbers(read_logs.frame(tmp_path / "a b-2")), numbers(first), check_exact=True)
    output = capsys.readouterr().out
    assert "3.weight" in output and shlex.split(output.strip().splitlines()[-1])[2] == str(tmp_path / "a b-2")
    page = tmp_path / "a b-2" / "report.html"
    assert f"  {page}\n" in output and "at 640 examples" in page.read_text(encoding="utf-8")
    assert run(tmp_path / "seed", "--stats_steps 1 --skip_stats 1 --seed 1")["val_loss"][0] != first["val_loss"][0]


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--nonlin 0 --dataset_size 5", "exact"),
        ("--stats_method kron --data_width 4", "kron"),
        ("--stats_method ekfac --data_width 2 --train_steps 0", "ekfac"),
    ],
)
def test_statistics_agree_with_autograd(tmp_path, flags, method):
    first = run(tmp_path, f"--stats_steps 1 --stats_batch_size 8 --autograd_check 1 {flags}").loc[0]
    assert first["1=weight/method"] == method
    assert 0 < first["autograd_check_error"] < 1e-4


@pytest.mark.parametrize("statistic", ["grad_fro", "sigma_l2", "diversity", "grad_curv", "H_l2"])
def test_the_autograd_check_sees_an_error_of_one_percent(statistic):
    model, batch = build_model(4, True), (torch.randn(6, 16), torch.arange(6))
    report = curv.analyze(model, batch, F.cross_entropy, params="1.bias")
    report["1.bias"]._values[statistic] *= 1.01
    with pytest.raises(curv.CurvError, match=f"{statistic} of 1.bias"):
        check_report(report, model, *batch)


@pytest.mark.parametrize("rate", [1e-3, 1.0, 1e25])
def test_a_newton_update_is_damped_and_bounded(rate):
    """The last bias has H = mean(diag p − ppᵀ), which the Kronecker form keeps exact."""
    data, _ = load_digits(train_size=16)
    training = Training(train_tiny.parse_flags(["--method=newton", "--lmb=0.05", f"--lr={rate}"]), data)
    parameters = list(training.model.parameters())
    before = [parameter.detach().clone() for parameter in parameters]
    logits = training.model(data.images)
    gradients = torch.autograd.grad(F.cross_entropy(logits, data.labels), parameters)
    p = logits.detach().softmax(1)
    newton = torch.linalg.solve(p.mean(0).diag() - p.T @ p / 16 + 0.05 * torch.eye(10), gradients[-1])
    training.update()
    steps = [old - new.detach() / (1 - 1e-3) for old, new in zip(before, parameters, strict=True)]
    length = steps[-1].norm() / newton.norm()
    torch.testing.assert_close(steps[-1], length * newton, rtol=1e-3, atol=1e-7)
    if rate < 1:
        assert length == pytest.approx(rate, rel=1e-3)
    else:
        slope = sum((step * gradient).sum() for step, gradient in zip(steps, gradients, strict=True))
        assert length * slope == pytest.approx(TRUST_REGION, rel=1e-2)


def test_newton_learns_in_fewer_steps(tmp_path):
    flags = "--skip_stats 1 --stats_steps 10 --method"
    newton, gradient = (run(tmp_path / m, f"{flags} {m}")["val_accuracy"].iloc[-1] for m in ("newton", "gradient"))
    assert newton > 0.87 > gradient


@pytest.mark.parametrize("flags", ["--lr 1000", "--lr 1e20 --train_steps 1"])
def test_a_diverged_run_stops_and_says_so(tmp_path, capsys, flags):
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, f"{SMALL} {flags}")
    assert "error: training diverged" in capsys.readouterr().err
    assert read_logs.frame(tmp_path)["total/H_l2"][0] > 0


def test_an_interrupt_loses_no_finished_round(tmp_path, monkeypatch, capsys):
    def update(training, original=Training.update):
        if training.examples > 640:
            assert read_logs.frame(tmp_path)["train_loss"][640] > 0  # on disk already, in case of a kill
            raise KeyboardInterrupt
        return original(training)

    monkeypatch.setattr(Training, "update", update)
    with pytest.raises(SystemExit, match="130"):
        run(tmp_path, SMALL)
    assert [event.step for event in read_logs.events(tmp_path).Scalars("total/H_l2")] == [0, 640]
    assert "tensorboard --logdir" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stats_steps 0", "at least 1"),
        ("--lr nan", "--lr"),
        ("--lmb 0", "--lmb"),
        ("--train_steps 1.5", "invalid int"),
        ("--data_width 29", "from 1 to 28"),
        ("--method adam", "invalid choice"),
        ("--device abacus", "abacus"),
        ("--device meta", "meta"),
        ("--dataset_size 4001", "there are 4000"),
        ("--data nowhere", "nowhere has no train-images"),
        ("--data ~no-such-user/x", "has no train-images"),
        ("--skip_stats 1 --autograd_check 1", "--skip_stats"),
        ("--colour red", "unrecognized"),
    ],
)
def test_a_bad_flag_gets_one_line(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match=r"[12]"):
        run(tmp_path / "run", flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_wandb_gets_the_run(tmp_path):
    frame = run(tmp_path / "named", "--wandb 1 --skip_stats 1 --stats_steps 1")
    (started,) = (record.run for record in read_logs.wandb_records(tmp_path / "named") if record.HasField("run"))
    assert (started.project, started.display_name) == ("curv_train_tiny", "named")
    assert read_logs.wandb_rows(tmp_path / "named")[-1]["val_loss"] == frame["val_loss"][640]


def on_two_ranks(script, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, *torchrun.split(), script, *arguments]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback})


NO_THREAD_IS_LEFT = """
from pathlib import Path
from curv_experiments import train_tiny

train_tiny.main()
assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the threads' names are read from /proc")
def test_the_ranks_threads_end_before_python_does(tmp_path):
    (script := tmp_path / "script.py").write_text(NO_THREAD_IS_LEFT)
    on_two_ranks(script, "--logdir", tmp_path / "run", "--stats_steps", "1", "--skip_stats")


def test_two_ranks_train_like_one_and_log_the_noise_scale(tmp_path):
    on_two_ranks(train_tiny.__file__, "--logdir", tmp_path / "two", *SMALL.split())
    assert [path.name for path in tmp_path.iterdir()] == ["two"]
    two, one = read_logs.frame(tmp_path / "two"), run(tmp_path / "one", SMALL)
    columns = ["val_loss", "total/H_l2"]
    pd.testing.assert_frame_equal(two[columns], one[columns], rtol=1e-4)

    data, _ = load_digits()
    training = Training(train_tiny.parse_flags([]), data)
    for _ in range(10):
        training.update()
    halfway = curv.critical_batch(training.model, tuple(data), F.cross_entropy).simple.value
    assert halfway / 2 < two["noise_scale"][1280] < halfway * 2
