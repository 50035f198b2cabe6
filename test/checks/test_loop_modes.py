"""Training in eval mode and evaluating in train mode are named, and modes that are set on purpose are not."""

import copy
import linecache

import pytest
import torch
import torch.nn.functional as F
from followed import following
from torch import nn
from torch.utils.data import DataLoader

from curv._checks import eval_in_train_mode, stuck_in_eval
from curv._checks.finding import Finding, NotChecked
from curv._logs.history import read_history
from curv._logs.tags import END, NOTES

BATCHES = 12
VALIDATION = torch.linspace(-1, 2, 80).view(16, 5)


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training)


LAYERS = {
    "dropout": nn.Dropout,
    "functional": Functional,
    "norm": lambda: nn.BatchNorm1d(8),
    "no dropout": lambda: nn.Dropout(0.0),
}


def nothing(model):
    pass


def trained(folder, layer, before=nothing, after=nothing, batches=BATCHES, **settings):
    """`before` and `after` are called with the model around each of three epochs."""
    with following(folder, **settings):
        body = nn.Sequential(nn.Linear(5, 8), LAYERS[layer](), nn.Tanh())
        model = nn.Sequential(body, nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            before(model)
            for _ in range(batches):
                optimizer.zero_grad()
                F.cross_entropy(model(torch.randn(8, 5)), torch.randint(3, (8,))).backward()
                optimizer.step()
            after(model)
    history = read_history(folder)
    assert NOTES not in history.details
    return history


@pytest.mark.parametrize("layer", ["dropout", "functional", "norm"])
def test_eval_mode_after_the_first_validation(tmp_path, layer):
    finding = stuck_in_eval.check(trained(tmp_path, layer, after=lambda model: model.eval()))
    assert "lambda model: model.eval()" in linecache.getline(__file__, int(finding.source.rpartition(":")[2]))
    assert (finding.layer, finding.is_certain) == ("0.1", True) and BATCHES <= finding.step <= BATCHES + 2


@pytest.mark.parametrize("layer", ["dropout", "norm"])
def test_eval_mode_from_the_start(tmp_path, layer):
    finding = stuck_in_eval.check(trained(tmp_path, layer, before=nn.Module.eval))
    assert "never put in train mode" in finding.title and finding.step == 0


def test_a_part_that_stays_in_eval_mode(tmp_path):
    assert stuck_in_eval.check(trained(tmp_path, "dropout", lambda model: model[1].train(), nn.Module.eval))


def test_a_run_that_is_stopped_before_its_first_validation_is_not_checked(tmp_path):
    history = trained(tmp_path, "norm")
    checks = stuck_in_eval.check, eval_in_train_mode.check
    assert [check(history) for check in checks] == [None, None]
    history.details[END]["stopped"] = True
    assert all(isinstance(check(history), NotChecked) for check in checks)


def pretrained_in_eval(model):
    model[0][1].num_batches_tracked.fill_(1000)
    model.eval()


ON_PURPOSE = {
    "train mode again": ("dropout", nn.Module.train, nn.Module.eval),
    "nothing depends on the mode": ("no dropout", nothing, nn.Module.eval),
    "only the BatchNorm": ("norm", nothing, lambda model: model[0][1].eval()),
    "only the dropout": ("dropout", nothing, lambda model: model[0][1].eval()),
    "a backbone's statistics": ("norm", nothing, lambda model: model[0].eval()),
    "a pretrained model's statistics": ("norm", pretrained_in_eval, nothing),
    "a frozen BatchNorm": ("norm", nothing, lambda model: model.eval()[0][1].requires_grad_(False)),
    "a linear probe": ("dropout", lambda model: model.eval()[0].requires_grad_(False), nothing),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_eval_mode_on_purpose(tmp_path, name):
    assert stuck_in_eval.check(trained(tmp_path, *ON_PURPOSE[name])) is None


def with_graphs(model):
    for _ in range(4):
        model(torch.randn(8, 5))


@torch.no_grad()
def one_batch(model):
    model(torch.randn(8, 5))


@torch.inference_mode()
def from_a_loader(model):
    for batch in DataLoader(VALIDATION, 8):
        model(batch)


@pytest.mark.parametrize(("evaluate", "count"), [(with_graphs, "4 batches"), (one_batch, "1 batch ")])
def test_a_batch_norm_counts_the_validation_batches(tmp_path, evaluate, count):
    finding = eval_in_train_mode.check(trained(tmp_path, "norm", after=evaluate))
    assert (finding.step, finding.layer, finding.is_certain) == (BATCHES, "0.1", True) and count in finding.evidence


def test_a_first_validation_after_the_steps_that_are_each_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._record.readers.evaluations._COUNTED_STEPS", 20)
    finding = eval_in_train_mode.check(trained(tmp_path, "norm", after=one_batch, batches=50))
    assert 50 <= finding.step <= 1.15 * 50 and "1 batch " in finding.evidence


def test_dropout_needs_a_loader_or_a_hook(tmp_path, monkeypatch):
    assert eval_in_train_mode.check(trained(tmp_path / "a", "dropout", after=one_batch)) == NotChecked(
        "needs curv check"
    )
    hooked = eval_in_train_mode.check(trained(tmp_path / "b", "functional", after=one_batch, probes=True))
    monkeypatch.setattr("curv._record.readers.evaluations.all_modules", list)  # other tests leave models behind
    loaded = eval_in_train_mode.check(trained(tmp_path / "c", "dropout", after=from_a_loader))
    for finding in hooked, loaded:
        assert finding.step == BATCHES and "test_loop_modes.py:" in finding.source


def test_a_hook_counts_an_evaluation_that_builds_graphs(tmp_path):
    finding = eval_in_train_mode.check(trained(tmp_path, "dropout", after=with_graphs, probes=True))
    assert finding.step == BATCHES and "4 batches" in finding.evidence and "dropped" in finding.evidence


def in_eval_mode(model):
    from_a_loader(model.eval())


def sampled(model):
    batch = torch.randn(8, 5)
    with torch.no_grad():
        return [model(batch) for _ in range(5)]


def dropout_alone(model):
    model.eval()[0][1].train()
    from_a_loader(model)


def refreshed(model):
    torch.optim.swa_utils.update_bn(DataLoader(torch.randn(40, 5), 8), model)


def loaded(model):
    model.load_state_dict({"0.1.num_batches_tracked": model[0][1].num_batches_tracked + 50}, strict=False)


PROPER = {
    "eval mode": ("norm", in_eval_mode, False),
    "eval mode with dropout": ("dropout", in_eval_mode, False),
    "a copy in eval mode": ("dropout", lambda model: in_eval_mode(copy.deepcopy(model)), False),
    "Monte Carlo dropout": ("dropout", sampled, True),
    "Monte Carlo dropout over a loader": ("dropout", lambda model: [from_a_loader(model) for _ in range(5)], False),
    "Monte Carlo dropout in eval mode": ("dropout", dropout_alone, True),
    "refreshed statistics": ("norm", refreshed, True),
    "a loaded checkpoint": ("norm", loaded, False),
}


@pytest.mark.parametrize("name", PROPER)
def test_other_uses_of_a_model_between_steps(tmp_path, name):
    layer, after, probes = PROPER[name]
    answer = eval_in_train_mode.check(trained(tmp_path, layer, nn.Module.train, after, probes=probes))
    assert answer is None if name.startswith("eval mode") else not isinstance(answer, Finding)


def test_passes_without_gradients_at_every_step_are_a_part_of_the_training(tmp_path):
    with following(tmp_path, probes=True):
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(40):
            step < 15 or one_batch(model)  # as pseudo-labels after a warm-up
            model(torch.randn(8, 5)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert eval_in_train_mode.check(read_history(tmp_path)) is None


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_only_a_pass_without_steps_is_an_evaluation(tmp_path, monkeypatch, is_evaluated):
    """One loader gives the training batches under `no_grad()`, or else both those and a validation's."""
    monkeypatch.setattr("curv._record.readers.evaluations.all_modules", list)
    loader = DataLoader(VALIDATION, 2)
    with following(tmp_path):
        model = nn.Sequential(nn.Linear(5, 8), nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            for batch in loader if is_evaluated else torch.no_grad(lambda: (yield from loader))():
                model(batch).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                list(map(model, loader if is_evaluated else ()))
    assert isinstance(eval_in_train_mode.check(read_history(tmp_path)), Finding) == is_evaluated
