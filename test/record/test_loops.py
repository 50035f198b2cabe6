"""What `curv run` logs for loops as people write them, against values that the loops compute themselves."""

import copy
import gc
import json
import threading
import weakref
from functools import partial

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from followed import by_step, followed, following, printed, verdict_on
from hypothesis import given
from hypothesis import strategies as st
from monitored import LanguageModel, examples, gradients, mlp, sequences
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from curv._logs.history import read_history

approx = pytest.approx
STEPS = 30


def flat(parameters):
    return parameters_to_vector(parameters).detach().double()


def loss_of(model, step):
    x, _ = examples(seed=step)
    return F.cross_entropy(model(x), (x[:, 0] > 1).long())


def sgd(model, steps=STEPS, losses=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        (loss := loss_of(model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses is None or losses.append(loss.item())


def logged_losses(folder):
    return [run.history["train/loss"].values.tolist() for run in verdict_on(folder).runs]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loop_with_accumulation_and_clipping(tmp_path, scaled):
    model, (x, y), copies = mlp(), examples(4), []

    def train():
        groups = [{"params": model[:2].parameters(), "lr": 0.25}, {"params": model[3].parameters()}]
        optimizer, scaler = torch.optim.SGD(groups, 0.5), torch.amp.GradScaler("cpu", enabled=scaled)
        for _ in range(4):
            copies.append(copy.deepcopy(model))
            for _ in range(2):
                scaler.scale(F.cross_entropy(model(x), y) / 2).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    history = followed(tmp_path, train)
    for step in range(3):
        squares = {name: float(each.mean(0).square().sum()) for name, each in gradients(copies[step], (x, y)).items()}
        before, after = (flat(each[3].parameters()) for each in copies[step : step + 2])
        expected = {
            "train/loss": F.cross_entropy(copies[step](x), y).item(),
            "train/learning_rate": 0.5,
            "train/learning_rate/group_0": 0.25,
            "train/learning_rate/group_1": 0.5,
            "train/grad_norm": sum(squares.values()) ** 0.5,
            "0/grad_share": (squares["0.weight"] + squares["0.bias"]) / sum(squares.values()),
            "3/update_ratio": float((after - before).norm() / before.norm()),
            "3/weight_scale": (copies[step][3].weight.square().mean() * 7).sqrt().item(),
        }
        assert {tag: by_step(history, tag)[step] for tag in expected} == approx(expected, rel=1e-3)
    assert printed(tmp_path).startswith("curv: 4 steps of SGD on Sequential.")


# Each is plain SGD at a rate of 0.1, in another spelling.


def by_hand(model, clear=lambda value: setattr(value, "grad", None)):
    for step in range(STEPS):
        loss_of(model, step).backward()
        for value in model.parameters():
            value.data.add_(value.grad, alpha=-0.1)
            clear(value)


def by_hand_in_two_halves(model):
    for step in range(STEPS):
        model.zero_grad()
        for _ in range(2):
            (loss_of(model, step) / 2).backward()
        with torch.no_grad():
            for value in model.parameters():
                value -= 0.1 * value.grad


def master_weights(model, optimizers=1):
    groups = [[value for value in model.parameters() if value.ndim == rank] for rank in (2, 1)]
    masters = [parameters_to_vector(group).detach().clone().requires_grad_() for group in groups]
    whole = torch.optim.SGD([{"params": [master]} for master in masters], 0.1)
    each = [torch.optim.SGD([master], 0.1) for master in masters]
    for step in range(STEPS):
        (loss_of(model, step) * 2.0**16).backward()
        for index, (group, master) in enumerate(zip(groups, masters, strict=True)):
            master.grad = parameters_to_vector(value.grad for value in group) / 2**16
            kept, whole.param_groups = whole.param_groups, [whole.param_groups[index]]
            (whole if optimizers == 1 else each[index]).step()
            whole.param_groups, master.grad = kept, None
            vector_to_parameters(master.detach().clone(), group)
        model.zero_grad()


def in_backward(model):
    def update(optimizer, parameter):
        optimizer.step()
        optimizer.zero_grad()

    for value in model.parameters():
        value.register_post_accumulate_grad_hook(partial(update, torch.optim.SGD([value], 0.1)))
    for step in range(STEPS):
        loss_of(model, step).backward()


def sam(model, through_data=False, closure=False):
    """The second pass is at other weights, and has the first one's gradient so that the update stays SGD's."""

    class Sam(torch.optim.Optimizer):
        def step(self):
            before = [(value.detach().clone(), value.grad.clone()) for value in model.parameters()]
            with torch.no_grad():
                for value in model.parameters():
                    (value.data if through_data else value).add_(value.grad)
            self.zero_grad(set_to_none=not through_data)
            pairs = zip(model.parameters(), before, strict=True)
            sum((value * gradient).sum() for value, (_, gradient) in pairs).backward()
            for value, (weights, _) in zip(model.parameters(), before, strict=True):
                value.data = weights
            base.step()

    two_steps, outer = Sam.step, Sam(model.parameters(), {"lr": 0.1})
    base = torch.optim.SGD(outer.param_groups)
    for step in range(STEPS):
        loss_of(model, step).backward()
        outer.step() if closure else two_steps(outer)
        outer.zero_grad()


def moved_by_hooks(model):
    """As under DeepSpeed's ZeRO stage 2, the gradients are gone when `backward()` returns."""
    master, parts = parameters_to_vector(model.parameters()).detach().clone().requires_grad_(), {}

    def take(value):
        parts[value], value.grad = value.grad, None

    optimizer = torch.optim.SGD([master], 0.1)
    for value in model.parameters():
        value.register_post_accumulate_grad_hook(take)
    for step in range(STEPS):
        loss_of(model, step).backward()
        master.grad = parameters_to_vector(parts[value] for value in model.parameters())
        optimizer.step()
        vector_to_parameters(master.detach().clone(), model.parameters())


def scaled_by_hand(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        (loss_of(model, step) * (scale := 2.0 ** (7 + step // 10))).backward()
        for value in model.parameters():
            value.grad /= scale
        optimizer.step()
        optimizer.zero_grad()


def by_hand_then_saliency(model):
    by_hand(model)
    for step in range(5):
        model.zero_grad()
        (-loss_of(model, step)).backward()


def with_closure(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        optimizer.step(lambda step=step: optimizer.zero_grad() or loss_of(model, step).backward())


def with_discarded_pass(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        (50 * loss_of(model, 99)).backward()  # as in adversarial training
        for value in model.parameters():
            value.grad.data.zero_()
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def reentrant(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        loss_of(lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), step).backward()
        optimizer.step()
        optimizer.zero_grad()


def compiled(model, what):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    compile = partial(torch.compile, backend="aot_eager")
    forward = compile(model, fullgraph=True) if what == "model" else model
    update = compile(lambda: optimizer.step()) if what == "update" else optimizer.step

    def whole(x):
        F.cross_entropy(forward(x), (x[:, 0] > 1).long()).backward()
        update()
        optimizer.zero_grad()

    whole = compile(whole) if what == "step" else whole
    for step in range(STEPS):
        whole(examples(seed=step)[0])
    torch.compiler.reset()
    return [optimizer]


SPELLINGS = {
    "by hand": by_hand,
    "by hand, zeroed through .data": partial(by_hand, clear=lambda value: value.grad.data.zero_()),
    "by hand, accumulated": by_hand_in_two_halves,
    "master weights": master_weights,
    "master weights with an optimizer each": partial(master_weights, optimizers=2),
    "master weights, with hooks": moved_by_hooks,
    "a loss scale by hand": scaled_by_hand,
    "by hand, then other passes": by_hand_then_saliency,
    "in the backward pass": in_backward,
    "SAM": sam,
    "SAM through .data": partial(sam, through_data=True),
    "SAM in one call": partial(sam, closure=True),
    "a closure": with_closure,
    "a discarded pass": with_discarded_pass,
    "a reentrant checkpoint": reentrant,
    **{f"a compiled {what}": partial(compiled, what=what) for what in ("model", "update", "step")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_sgd_gives_the_same_log(tmp_path, spelling):
    losses, model = [], mlp()
    expected = followed(tmp_path / "plain", lambda: sgd(mlp(), losses=losses))
    found = followed(tmp_path, lambda: SPELLINGS[spelling](model))
    (run,) = verdict_on(tmp_path).runs
    assert (run.steps, run.findings, run.notes, run.is_complete) == (STEPS, [], [], True)
    assert by_step(found, "train/loss") == approx(dict(enumerate(losses)), rel=1e-4)
    tags = ["1/update_ratio", "3/weight_scale", *["train/grad_norm", "0/grad_share"] * ("hooks" not in spelling)]
    for tag in tags + ["train/learning_rate"] * (not spelling.startswith("by hand")):
        assert by_step(found, tag) == approx(by_step(expected, tag), rel=1e-3), tag


def test_the_log_has_every_loss_and_repeats(tmp_path):
    def lines(folder):
        followed(folder, lambda: sgd(mlp(), 400))
        return [json.loads(line) | {"wall_time": 0} for line in (folder / "log.jsonl").read_text().splitlines()]

    first = lines(tmp_path / "first")
    assert first == lines(tmp_path / "second")
    assert [line["step"] for line in first if "train/loss" in line] == list(range(400))
    assert 20 < sum("0/grad_share" in line for line in first) < 80


@given(st.dictionaries(st.integers(12, 59), st.sampled_from(["twice", "discard", "other", "ascent", "group", "jump"])))
def test_a_plain_loop_that_now_and_then_does_something_else(tmp_path_factory, oddities):
    folder, model, other, losses, rates = tmp_path_factory.mktemp("run"), mlp(), mlp(), [], []
    with following(folder):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(60):
            oddity = oddities.get(step)
            if oddity in ("discard", "other"):
                (7 * loss_of(model if oddity == "discard" else other, 99)).backward()
                optimizer.zero_grad()
            parts = [loss_of(model, step) * (50 if oddity == "jump" else 1) for _ in range(1 + (oddity == "twice"))]
            for part in parts:
                part.backward()
            if oddity == "ascent":
                with torch.no_grad():
                    for value in model.parameters():
                        value += 0.1 * value.grad
                optimizer.zero_grad()
                loss_of(model, 99).backward()
            if oddity == "group":
                optimizer.add_param_group({"params": torch.ones(1, requires_grad=True), "lr": 0.0})
            optimizer.param_groups[0]["lr"] = rate = 1 / (step + 50)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(sum(parts).item()), rates.append(rate)
    assert logged_losses(folder) == [approx(losses)]
    assert read_history(folder)["train/learning_rate"].values.tolist() == rates


def test_a_step_that_the_scaler_skips_is_counted(tmp_path):
    model, scaler, losses = mlp(), torch.amp.GradScaler("cpu"), []

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            scaler.scale(loss := loss_of(model, step)).backward()
            model[0].weight.grad[0, 0] = torch.inf if step in (0, 3) else 0
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())

    history = followed(tmp_path, train)
    assert history["train/loss"].values == approx(losses)
    assert (history["0/update_ratio"].values == 0).tolist() == [True, False, False, True, False, False]


def test_a_line_search_logs_the_loss_that_its_step_returns(tmp_path):
    model, losses = mlp(), []

    def closure():
        model.zero_grad()
        (loss := loss_of(model, 0)).backward()
        return loss

    def train():
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=12)
        losses.extend(optimizer.step(closure).item() for _ in range(3))

    assert followed(tmp_path, train)["train/loss"].values == approx(losses)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clips_weights", [False, True])
def test_each_player_of_a_gan_gets_its_own_loss(tmp_path, set_to_none, clips_weights):
    generator, critic = nn.Linear(2, 5), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
    losses = [], []

    def train():
        first, second = (torch.optim.SGD(player.parameters(), 0.1) for player in (critic, generator))
        for step in range(3 * STEPS):
            for value in critic.parameters() if clips_weights else ():
                value.data.clamp_(-0.1, 0.1)
            first.zero_grad(set_to_none)
            fake = generator(torch.randn(8, 2))
            parts = F.softplus(-critic(examples()[0])).mean(), F.softplus(critic(fake.detach())).mean()
            for part in parts:
                part.backward()
            first.step()
            losses[0].append(sum(parts).item())
            if step > 40 and step % 3 == 0:
                second.zero_grad(set_to_none)
                (loss := 10 * F.softplus(-critic(fake)).mean()).backward()
                second.step()
                losses[1].append(loss.item())

    assert "total/noise_ratio" not in followed(tmp_path, train)
    assert logged_losses(tmp_path) == [approx(each) for each in losses]


@pytest.mark.parametrize("way", ["apart", "summed", "chained"])
def test_two_models_with_their_own_optimizers(tmp_path, way):
    first, second, losses = mlp(), nn.Linear(3 if way == "chained" else 5, 3), ([], [])

    def train():
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
        for step in range(STEPS):
            models = [nn.Sequential(first, second)] if way == "chained" else [first, second]
            own = [loss_of(model, step) for model in models]
            for loss in own if way == "apart" else [sum(own)]:
                loss.backward()
            for index, optimizer in enumerate(optimizers):
                optimizer.step()
                optimizer.zero_grad()
                losses[index].append(own[index % len(own)].item())

    history = followed(tmp_path, train)
    if way == "summed":
        assert "train/loss" not in history and "train/loss" not in read_history(tmp_path / "optimizer-2")
        assert "cannot tell which loss is whose" in printed(tmp_path) and "No fault" not in printed(tmp_path)
    else:
        assert logged_losses(tmp_path) == [approx(each) for each in losses]


def test_heads_that_take_turns(tmp_path):
    heads, losses = nn.ModuleList(nn.Linear(5, 3) for _ in range(6)), []

    def train():
        optimizer = torch.optim.SGD(heads.parameters(), 0.1)
        for step in range(120):
            (loss := loss_of(heads[step // 20], step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    assert followed(tmp_path, train)["train/loss"].values == approx(losses)


def test_models_in_threads(tmp_path):
    models, losses = [nn.Sequential(mlp(), nn.Linear(3, 3 + k)) for k in range(4)], [[], [], [], []]

    def train():
        threads = [threading.Thread(target=sgd, args=(m, 100, own)) for m, own in zip(models, losses, strict=True)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    followed(tmp_path, train)
    assert sorted(logged_losses(tmp_path)) == [approx(each) for each in sorted(losses)]


@pytest.mark.parametrize("train", [sgd, by_hand])
def test_twelve_folds_each_get_a_log_and_are_freed(tmp_path, train):
    with following(tmp_path):
        for _ in range(12):
            model = mlp()
            train(model)
            weight = weakref.ref(model[0].weight)
            del model
            weight() is None or gc.collect()
            assert weight() is None
    runs = verdict_on(tmp_path).runs
    assert [(run.steps, run.is_complete, len(run.history["train/loss"].steps)) for run in runs] == [(30, True, 30)] * 12
    assert printed(tmp_path).splitlines()[11].startswith("curv: 30 steps of") and "(optimizer-12)" in printed(tmp_path)


def test_a_second_stage_has_its_own_log(tmp_path):
    model, losses = mlp(), []

    def train():
        optimizers = [kind(model.parameters(), 0.01) for kind in (torch.optim.Adam, torch.optim.SGD)]
        for step in range(2 * STEPS):
            model.zero_grad()
            (loss := loss_of(model, step)).backward()
            optimizers[step // STEPS].step()
            losses.append(loss.item())

    followed(tmp_path, train)
    assert logged_losses(tmp_path) == [approx(losses[:STEPS]), approx(losses[STEPS:])]


def test_plain_tensors_and_a_group_that_is_added(tmp_path):
    first, second, loose = nn.Linear(5, 4), nn.Linear(4, 3), torch.ones(2, requires_grad=True)

    def train():
        optimizer = torch.optim.SGD([*first.parameters(), loose], 0.1)
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": second.parameters(), "lr": 0.5})
            loss_of(nn.Sequential(first, second).forward, step).backward()
            optimizer.step()

    history = followed(tmp_path, train)
    assert {layer: list(steps) for layer, (steps, _) in history.by_prefix("grad_share").items()} == {
        "Linear": [0, 1, 2, 3],
        "tensor_2": [0, 1, 2, 3],
        "Linear_2": [2, 3],
    }
    assert history["train/learning_rate"].values.tolist() == [0.1, 0.1, 0.5, 0.5]


def test_steps_on_gradients_from_autograd_grad_have_no_loss(tmp_path):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            found = torch.autograd.grad(loss_of(model, step), list(model.parameters()))
            for value, gradient in zip(model.parameters(), found, strict=True):
                value.grad = gradient
            optimizer.step()

    history = followed(tmp_path, lambda: train(mlp()))
    assert "train/loss" not in history and len(history["0/update_ratio"].steps) == 6
    assert "logs no loss" in printed(tmp_path) and "Not checked: blow-up" in printed(tmp_path)


def test_backward_passes_without_an_update_leave_no_log(tmp_path):
    with following(tmp_path):
        model = mlp()
        for step in range(3):
            model.zero_grad()
            loss_of(model, step).backward()
        del model
        loss_of(mlp(), 0).backward()
    assert not list(tmp_path.iterdir()) and "no change of the weights" in printed(tmp_path)


def test_a_step_that_runs_its_graph_again_has_no_loss(tmp_path):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            (loss := loss_of(model, step)).backward(retain_graph=True)
            optimizer.zero_grad()
            (loss * 9).backward()  # as in ghost clipping
            optimizer.step()
            optimizer.zero_grad()

    assert "train/loss" not in followed(tmp_path, lambda: train(mlp())) and "cannot tell" in printed(tmp_path)


def test_a_forward_pass_that_renormalises_weights_is_no_step(tmp_path):
    table, losses = nn.Embedding(500, 3, max_norm=0.1), []
    with following(tmp_path):
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for _ in range(3):
            parts = []
            for _ in range(12):
                parts.append(table(torch.randint(500, (8,))).square().mean())
                parts[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(sum(parts).item())
    assert logged_losses(tmp_path) == [approx(losses)]


def test_what_is_not_followed_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._record.recorder.MAX_RUNS", 2)
    with following(tmp_path):
        forgotten = nn.Linear(3, 3)
        optimizer = torch.optim.Adam(forgotten.parameters())
        first = mlp()
        first.register_forward_hook(lambda module, inputs, output: forgotten(output))
        sgd(first, 6), sgd(mlp(), 6), sgd(mlp(), 6)
        del optimizer
    assert "never take a step" in printed(tmp_path) and "only the first" in printed(tmp_path)
    assert "No fault" not in printed(tmp_path)


def test_tied_weights_are_one_layer(tmp_path):
    model, (x, y) = LanguageModel(), sequences()
    with following(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert list(read_history(tmp_path).by_prefix("grad_share")) == ["words", "places", "block.0", "block.1"]


def test_the_update_of_a_large_tensor_is_estimated_from_every_column(tmp_path):
    model, x = nn.Linear(256, 512, bias=False), torch.randn(8, 256) * (torch.arange(256) % 8 == 3)
    before = flat(model.parameters())
    with following(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        F.cross_entropy(model(x), torch.arange(8)).backward()
        optimizer.step()
    exact = float((flat(model.parameters()) - before).norm() / before.norm())
    assert read_history(tmp_path)["weight/update_ratio"].values == approx(exact, rel=0.3)


def test_the_trainer(tmp_path):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3, "logging_steps": 1}
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **options)
    data = [{"input_ids": ids, "labels": ids} for ids in sequences()[0]]
    trainer = transformers.Trainer(model, args, train_dataset=data)
    history = followed(tmp_path / "curv", lambda: [trainer.train()])
    for name in ("loss", "learning_rate", "grad_norm"):
        assert history[f"train/{name}"].values == approx([row[name] for row in trainer.state.log_history[:3]], rel=1e-3)
    assert "transformer.h.0.mlp.c_fc/update_ratio" in history and len(verdict_on(tmp_path / "curv").runs) == 1


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp()

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", [0, 1])
def test_lightning(tmp_path, share):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger", "enable_checkpointing"], False)
    trainer, (x, y) = lightning.Trainer(accelerator="cpu", max_steps=3, accumulate_grad_batches=2, **quiet), examples()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4)
    history = followed(tmp_path, lambda: trainer.fit(Task(), loader), share)
    assert history["train/loss"].values == approx([F.cross_entropy(mlp()(x), y).item()] * 3)
    assert "network.0/grad_share" in history and ("network.0/sharpness_share" in history) == bool(share)
