"""What `curv run` logs for loops as people write them, against values that the loops compute themselves."""

import copy
import gc
import os
import random
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import ranks
import torch
import torch.nn.functional as F
import transformers
from followed import by_step, followed, following
from monitored import LanguageModel, examples, gradients, hooks_in, mlp, moments, noise_scale, sequences
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector

import curv
from curv._curvature.products import HessianProduct
from curv._logs.history import read_history

MEASURED = {"train/loss", "train/learning_rate", "train/grad_norm", "total/noise_scale", "hessian/sharpness"}
approx = pytest.approx


def flat(parameters):
    return parameters_to_vector(parameters).detach().double()


def sgd(model, steps=3, rate=0.1, batch=None):
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), rate), batch or examples()
    for _ in range(steps):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loop_with_accumulation_and_clipping(tmp_path, capsys, scaled):
    model, (x, y), copies = mlp(), examples(4), []

    def train():
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cpu", enabled=scaled)
        for _ in range(4):
            copies.append(copy.deepcopy(model))
            for _ in range(2):
                scaler.scale(F.cross_entropy(model(x), y) / 2).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    history, both = followed(tmp_path, train), (x.repeat(2, 1), y.repeat(2))
    rows = gradients(copies[1], both)
    squares = {name: float(each.mean(0).square().sum()) for name, each in rows.items()}
    variances = {name: float(moments(each)[0]) for name, each in rows.items()}
    sharpness = curv.curvature(copies[2].double(), (x.double(), y), F.cross_entropy, kind="hessian").top_eigenvalues(1)
    before, after = (flat(each[3].parameters()) for each in copies[1:3])
    expected = {
        "train/loss": F.cross_entropy(copies[1](x), y).item(),
        "train/learning_rate": 0.5,
        "train/grad_norm": sum(squares.values()) ** 0.5,
        "train/batch_size": 8,
        "total/noise_scale": noise_scale(rows),
        "0/grad_share": (squares["0.weight"] + squares["0.bias"]) / sum(squares.values()),
        "0/noise_share": (variances["0.weight"] + variances["0.bias"]) / sum(variances.values()),
        "3/update_ratio": float((after - before).norm() / before.norm()),
        "3/weight_scale": (copies[1][3].weight.square().mean() * 7).sqrt().item(),
    }
    assert {tag: by_step(history, tag)[1] for tag in expected} == approx(expected, rel=1e-3)
    assert by_step(history, "hessian/sharpness")[2] == approx(sharpness.item(), rel=0.01)
    assert by_step(history, "hessian/max_learning_rate")[2] == approx(2 / sharpness.item(), rel=0.01)
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.startswith("curv: 4 steps of SGD on Sequential.")
    assert len(printed.err.splitlines()) <= 10 and "curv added" in printed.err and not hooks_in(model)


def test_weights_buffers_and_random_streams_are_bit_identical(tmp_path):
    def train():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(20):
            F.cross_entropy(model(torch.randn(8, 5)), torch.randint(3, (8,))).backward()
            optimizer.step()
            optimizer.zero_grad()
        ends.append(([value.tolist() for value in model.state_dict().values()], random.random(), np.random.rand()))

    ends = []
    train()
    assert "hessian/max_learning_rate" in followed(tmp_path, train, share=1)
    assert ends[0] == ends[1]


def test_a_compiled_model_runs_compiled_between_measurements(tmp_path):
    model, compiled_steps = LanguageModel(), []

    def backend(graph, inputs):
        return lambda *args: compiled_steps.append(1) or graph(*args)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    history = followed(tmp_path, lambda: sgd(compiled, 6, 0, sequences()))
    assert by_step(history, "total/noise_scale") == {1: approx(noise_scale(gradients(model, sequences())), rel=1e-3)}
    assert list(by_step(history, "hessian/sharpness")) == [2] and len(compiled_steps) == 4
    assert list(history.by_prefix("grad_share")) == ["words", "places", "block.0", "block.1"]


def test_a_step_that_is_compiled_whole(tmp_path):
    model, (x, y) = mlp(), examples()
    optimizer = torch.optim.SGD(model.parameters(), 0)

    @torch.compile(backend="eager")
    def step():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    history = followed(tmp_path, lambda: [step() for _ in range(5)])
    assert history["train/loss"].values == approx([F.cross_entropy(model(x), y).item()] * 5)
    assert history["total/noise_scale"].values == approx(noise_scale(gradients(model, examples())), rel=1e-3)


def test_each_player_of_a_gan_gets_its_own_loss(tmp_path):
    generator, critic = nn.Linear(2, 5), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
    noise, real = torch.randn(8, 2), examples()[0]

    def critic_loss(critic):
        return F.softplus(-critic(real)).mean() + F.softplus(critic(generator(noise).detach())).mean()

    def train():
        first, second = (torch.optim.SGD(player.parameters(), 0) for player in (critic, generator))
        for _ in range(4):
            first.zero_grad(set_to_none=False)
            critic_loss(critic).backward()
            first.step()
            second.zero_grad()
            (10 * F.softplus(-critic(generator(noise))).mean()).backward()
            second.step()

    of_critic, of_generator = followed(tmp_path, train), read_history(tmp_path / "optimizer-2")
    assert of_critic["train/loss"].values == approx(critic_loss(critic).item())
    assert of_generator["train/loss"].values == approx(10 * F.softplus(-critic(generator(noise))).mean().item())
    names, values = zip(*critic.named_parameters(), strict=True)

    def loss_at(vector):
        parts = [part.view_as(value) for part, value in zip(vector.split([20, 4, 4, 1]), values, strict=True)]
        weights = dict(zip(names, parts, strict=True))
        return critic_loss(lambda x: torch.func.functional_call(critic, weights, x.double()))

    top = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss_at, flat(values)))[-1]
    assert of_critic["hessian/sharpness"].values == approx(float(top), rel=0.01)
    assert set(of_generator) >= MEASURED


def test_modules_that_are_called_one_by_one_and_a_loose_tensor(tmp_path):
    first, second, unused = nn.Linear(5, 4), nn.Linear(4, 3), torch.ones(2, requires_grad=True)

    def train():
        optimizer, (x, y) = torch.optim.SGD([*first.parameters(), *second.parameters(), unused], 0), examples()
        for _ in range(3):
            F.cross_entropy(second(first(x).tanh()), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    history = followed(tmp_path, train)
    assert set(history.by_prefix("grad_share")) == {"Linear", "Linear_2", "tensor_4"}
    expected = noise_scale(gradients(nn.Sequential(first, nn.Tanh(), second), examples()))
    assert history["total/noise_scale"].values == approx(expected, rel=1e-3)


def test_a_line_search_logs_its_last_loss_and_says_that_it_has_no_ceiling(tmp_path, capsys):
    model, (x, y), losses = mlp(), examples(), []

    def closure():
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        losses[-1] = loss.item()
        return loss

    def train():
        optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2)
        for _ in range(3):
            losses.append(None)
            optimizer.step(closure)

    assert followed(tmp_path, train)["train/loss"].values == approx(losses)
    assert "No stable rate is known for this LBFGS" in capsys.readouterr().err


def test_the_trainer(tmp_path):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3, "logging_steps": 1}
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **options)
    data = [{"input_ids": ids, "labels": ids} for ids in sequences()[0]]
    trainer = transformers.Trainer(model, args, train_dataset=data)
    history = followed(tmp_path / "curv", trainer.train)
    for name, first in (("loss", 0), ("learning_rate", 0), ("grad_norm", 1)):
        own = [row[name] for row in trainer.state.log_history[first:3]]
        assert history[f"train/{name}"].values == approx(own, rel=1e-3)
    assert set(history) >= MEASURED | {"hessian/max_learning_rate", "transformer.h.0.mlp.c_fc/noise_share"}
    assert history["train/batch_size"].values == [8]


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp()

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger", "enable_checkpointing"], False)
    trainer, (x, y) = lightning.Trainer(accelerator="cpu", max_steps=3, accumulate_grad_batches=2, **quiet), examples()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4)
    history = followed(tmp_path, lambda: trainer.fit(Task(), loader))
    assert history["train/loss"].values == approx([F.cross_entropy(mlp()(x), y).item()] * 3)
    assert history["total/noise_scale"].values == approx(noise_scale(gradients(mlp(), examples())), rel=1e-3)
    assert set(history) >= MEASURED | {"network.0/sharpness_share"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "place",
    [
        "curv._cli.follower.find_trainee",
        "curv._cli.norms._sq_norms",
        "curv._monitor.monitor.measure",
        "curv._monitor.backward_pass.BackwardPass.receive",
        "curv._monitor.sharpness.lanczos",
        "curv._logs.run_log.RunLog.scalars",
    ],
)
def test_no_failure_stops_or_changes_the_training(tmp_path, monkeypatch, capsys, place):
    def exhausted(*args, **options):
        raise torch.OutOfMemoryError("out of memory")

    (tmp_path / "log.jsonl").touch()
    sgd(plain := mlp(), 5)
    monkeypatch.setattr(place, exhausted)
    model = mlp()
    followed(tmp_path, lambda: sgd(model, 5))
    assert torch.equal(flat(model.parameters()), flat(plain.parameters())) and not hooks_in(model)
    assert "out of memory" in capsys.readouterr().err


def test_a_model_that_the_script_drops_is_freed(tmp_path):
    def train():
        for steps in (2, 3):  # the second ends in the middle of no measurement, the first in the middle of one
            model = mlp()
            sgd(model, steps)
            weight = weakref.ref(model[0].weight)
            del model
            gc.collect(), gc.collect()
            assert weight() is None

    assert len(followed(tmp_path, train)["train/loss"].steps) == 2
    assert len(read_history(tmp_path / "optimizer-2")["train/loss"].steps) == 3


def test_the_first_steps_are_on_disk_before_a_kill(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._logs.run_log.FLUSH_SECONDS", float("inf"))
    with following(tmp_path):
        model, (x, y) = mlp(), examples()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)  # kept, since its end would flush the log too
        for _ in range(12):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(read_history(tmp_path)["train/loss"].steps) == 12


def test_backward_passes_without_a_step_get_one_line_with_the_likely_cause(tmp_path, capsys):
    with following(tmp_path):
        mlp()(examples()[0]).sum().backward()
    (line,) = capsys.readouterr().err.splitlines()
    assert "GradScaler" in line


def test_many_optimizers_get_two_lines_each_and_their_folders_names(tmp_path, capsys):
    followed(tmp_path, lambda: [sgd(mlp()) for _ in range(3)])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 7 and lines[4].startswith("curv: 3 steps of SGD on Sequential (optimizer-3).")


def test_the_update_of_a_large_tensor_is_estimated_from_every_column(tmp_path):
    model = nn.Linear(256, 512, bias=False)
    before = flat(model.parameters())
    x = torch.randn(8, 256) * (torch.arange(256) % 8 == 3)
    history = followed(tmp_path, lambda: sgd(model, 1, batch=(x, torch.arange(8))))
    exact = float((flat(model.parameters()) - before).norm() / before.norm())
    assert history["weight/update_ratio"].values == approx(exact, rel=0.3)


def on_each_rank(rank, world_size, folder):
    batch = [part[4 * rank : 4 * rank + 4] for part in examples()]
    if ranks.CAN_SHARD:
        sharded(rank, folder)
    for name in ("torchrun", "alone"):
        model = nn.parallel.DistributedDataParallel(mlp())
        # "alone" is as when the script starts the other ranks itself.
        with following(Path(folder, name), share=1) if name == "torchrun" or rank == 0 else nullcontext():
            sgd(model, 12, 0, batch)
        os.environ.pop("RANK", None)


def sharded(rank, folder):
    model, (x, y) = fully_shard(mlp()), (part[4 * rank : 4 * rank + 4] for part in examples())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with following(Path(folder, "sharded")):
        for _ in range(3):
            for half in (slice(2), slice(2, 4)):
                (F.cross_entropy(model(x[half]), y[half]) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_ranks(tmp_path):
    ranks.run(on_each_rank, str(tmp_path))
    for name in ("sharded", "torchrun") if ranks.CAN_SHARD else ("torchrun",):
        history = read_history(tmp_path / name)
        assert history["total/noise_scale"].values == approx(noise_scale(gradients(mlp(), examples())), rel=1e-3)
        assert history["train/loss"].values == approx(F.cross_entropy(mlp()(examples()[0][:4]), examples(4)[1]).item())
    assert set(history) >= MEASURED and not history.restarts
    assert set(read_history(tmp_path / "alone")) & MEASURED == {"train/loss", "train/learning_rate", "train/grad_norm"}


@pytest.mark.parametrize(("slow_from", "steps", "last"), [(5, 10, 7), (0, 6, 2)])
def test_the_verdict_describes_the_last_sharpness_when_a_group_is_added(tmp_path, capsys, slow_from, steps, last):
    model, (x, y), add, clock = mlp(), examples(), HessianProduct.add, {"now": 0, "product": 0}

    def timed_add(self, vectors, *rest):
        clock["now"] += clock["product"] * len(vectors)
        add(self, vectors, *rest)

    def train():
        optimizer = torch.optim.Adam(model[1:].parameters())
        for step in range(steps):
            clock["product"] = step >= slow_from
            if step == 5:
                optimizer.add_param_group({"params": model[0].parameters()})
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            model.zero_grad()

    with (
        mock.patch.object(HessianProduct, "add", timed_add),
        mock.patch("curv._monitor.sharpness.perf_counter", lambda: clock["now"]),
    ):
        followed(tmp_path, train)
    verdict = capsys.readouterr().err
    assert f"at step {last}. The stable rate waits" in verdict and "a quick estimate" in verdict
