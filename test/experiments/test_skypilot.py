"""The `run` block of the SkyPilot task, with the variables that SkyPilot sets on each node."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sysconfig
from pathlib import Path

import pytest
import read_logs
import yaml

from curv_experiments import train_tiny

TASK = yaml.safe_load((Path(__file__).parents[2] / "examples" / "skypilot.yaml").read_text())


@contextlib.contextmanager
def node(folder, rank, gpus=0, **variables):
    """One of two nodes, working in `folder`. Both are this machine."""
    folder.mkdir(exist_ok=True)
    machine = {
        "SKYPILOT_NUM_NODES": "2",
        "SKYPILOT_NODE_RANK": str(rank),
        "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2",
        "SKYPILOT_NUM_GPUS_PER_NODE": str(gpus),
        "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    }
    command, environment = ["bash", "-c", TASK["run"]], os.environ | TASK["envs"] | machine | variables
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def on_two_nodes(folder, program):
    """What each node printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        variables = {"PORT": str(free.getsockname()[1]), "PROGRAM": shlex.join(program)}
    with node(folder / "head", 0, **variables) as head, node(folder / "worker", 1, **variables) as worker:
        outputs = [process.communicate(timeout=300)[0] for process in (head, worker)]
    assert (head.returncode, worker.returncode) == (0, 0)
    return outputs


def test_two_nodes_train_together_and_the_head_writes(tmp_path):
    flags = ["--stats_steps", "2", "--skip_stats", "--logdir", "my runs/$a"]
    head, worker = on_two_nodes(tmp_path, [train_tiny.__file__, *flags])
    assert "Gradient noise scale" in head  # which takes two ranks
    assert not worker
    assert read_logs.frame(tmp_path / "head/my runs/$a")["noise_scale"][1280] > 1
    assert not list((tmp_path / "worker").iterdir())


@pytest.mark.parametrize(("gpus", "processes", "device"), [(0, 1, "cpu"), (3, 3, "cuda")])
def test_by_default_the_experiment_runs_on_every_gpu(tmp_path, gpus, processes, device):
    torchrun = tmp_path / ".venv/bin/torchrun"
    torchrun.parent.mkdir(parents=True)
    torchrun.write_text('#!/bin/sh\necho "$@"\n')
    torchrun.chmod(0o755)
    with node(tmp_path, 1, gpus) as process:
        assert process.communicate(timeout=60)[0].strip() == (
            f"--nnodes 2 --node_rank 1 --nproc_per_node {processes} --master_addr 127.0.0.1 --master_port 29500 "
            f"experiments/train_tiny.py --device {device} --train_batch_size {64 * processes}"
        )


SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(30):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 5).square().mean().backward()
    optimizer.step()
print(model.module.bias.item())
dist.destroy_process_group()
"""


def test_under_curv_run_each_node_reports_on_its_own_rank(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    head, worker = on_two_nodes(tmp_path, ["-m", "curv", "run", str(tmp_path / "train.py")])
    assert float(worker) == float(head.splitlines()[0])
    for rank, name in enumerate(["head", "worker"]):  # the nodes share no folder
        (page,) = (tmp_path / name).rglob("report.html")
        verdict = json.loads(page.with_name("verdict.json").read_text())
        assert [(run["ranks"], run["steps"]) for run in verdict["runs"]] == [([rank], 30)]
        assert verdict["missing_ranks"] == [1 - rank]
