"""Small (model, batch, loss) problems, and the comparison of a report with the oracle's."""

import json
import math
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

GOLDEN = Path(__file__).parents[2] / "golden"
GOLDEN_CASES = sorted(path.stem for path in GOLDEN.glob("cases/*.json"))
PUBLISHED_RTOL = 3e-4  # the values are float32; the oracle is within 1e-4 of them
NEEDS_X = {"lyap_erank", "rho", "rho_rank", "step_div_1_adjusted", "batch_jain_full"}


def mlp(widths, activation=nn.ReLU, bias=True):
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b, bias=bias), activation())]
    return nn.Sequential(*layers[:-1]).double()


def half_squared_error(output, targets):
    return (output - targets).flatten(1).square().sum(1) / 2


def golden(name):
    return json.loads((GOLDEN / "cases" / f"{name}.json").read_text())


def frozen_problem(case):
    model = mlp(case["widths"])
    model.load_state_dict({k: torch.tensor(v, dtype=torch.float64) for k, v in case["parameters"].items()})
    inputs = torch.tensor(case["inputs"], dtype=torch.float64)
    if case["loss"] == "CrossEntropy":
        return model, (inputs, torch.tensor(case["targets"])), nn.CrossEntropyLoss()
    return model, (inputs, torch.tensor(case["targets"], dtype=torch.float64)), half_squared_error


def published():
    """The float32 model and batch of the published values, and those values."""
    inputs = json.loads((GOLDEN / "published_inputs.json").read_text())
    model = mlp([4, 10], bias=False).float()
    model[0].weight.data = torch.tensor(inputs["weight"])
    values = json.loads((GOLDEN / "published.json").read_text())["values"] | {"sparsity": 0.34}
    return model, (torch.tensor(inputs["pixels"]) / 255, torch.zeros(5, 10)), values


def assert_spectrum(actual, expected, rtol, label):
    """Either side may leave out trailing zeros."""
    actual, expected = (torch.as_tensor(s, dtype=torch.float64) for s in (actual, expected))
    size = max(len(actual), len(expected))
    actual, expected = (nn.functional.pad(s, (0, size - len(s))) for s in (actual, expected))
    atol = rtol * float(expected[0]) + 1e-24 if size else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda text: f"{label}: {text}")


def assert_block(block, expected, rtol=1e-7, label=""):
    """`expected` is one block of `oracle.analyze`."""
    values = {name: value for name, value in expected.items() if name != "spectra"}
    actual = {name: block[name] for name in values}
    assert actual == pytest.approx(values, rel=rtol, abs=1e-13, nan_ok=True), label
    for name, spectrum in expected["spectra"].items():
        assert_spectrum(block.spectra[name], spectrum, rtol, f"{label} {name}")


def assert_report(report, expected, rtol=1e-7, block_diagonal=False):
    assert [*report, "total"] == list(expected)
    for name in report:
        assert_block(report[name], expected[name], rtol, name)
    total = expected["total"]
    if block_diagonal and len(report) > 1:
        spectra = {name: s for name, s in total["spectra"].items() if name != "lyap"}
        total = total | dict.fromkeys(NEEDS_X, math.nan) | {"spectra": spectra}
    assert_block(report.total, total, rtol, "total")


def as_expected(report):
    """A report in the oracle's form, to compare another with."""
    blocks = {name: report[name] for name in report} | {"total": report.total}
    return {name: dict(block) | {"spectra": dict(block.spectra)} for name, block in blocks.items()}


class Scaled:
    """A loss inside a plain function, as users often write it."""

    def __init__(self, loss, factor=1.0):
        self.loss, self.factor = loss, factor

    def __call__(self, output, targets):
        return self.factor * self.loss(output, targets)


def _labels(output, ignored=False):
    labels = torch.randint(output.shape[1], output[:, 0].shape)
    if ignored:
        labels.view(-1)[1::3] = -100
    return labels


def _class_weights(output):
    return torch.rand(output.shape[1], dtype=torch.float64) + 0.2


def _soft(output):
    return torch.randn_like(output).softmax(1)


# name: output (classes on axis 1) -> (loss, targets)
LOSSES = {
    "cross_entropy": lambda o: (nn.CrossEntropyLoss(), _labels(o)),
    "summed_cross_entropy": lambda o: (nn.CrossEntropyLoss(reduction="sum"), _labels(o, True)),
    "class_weights": lambda o: (nn.CrossEntropyLoss(_class_weights(o)), _labels(o)),
    "ignore_index": lambda o: (nn.CrossEntropyLoss(), _labels(o, True)),
    "smoothing": lambda o: (nn.CrossEntropyLoss(label_smoothing=0.2), _labels(o)),
    "all_options": lambda o: (nn.CrossEntropyLoss(_class_weights(o), label_smoothing=0.1), _labels(o, True)),
    "soft_targets": lambda o: (nn.CrossEntropyLoss(), _soft(o)),
    "weighted_soft_targets": lambda o: (nn.CrossEntropyLoss(_class_weights(o), label_smoothing=0.1), _soft(o)),
    "mse": lambda o: (nn.MSELoss(), torch.randn_like(o)),
    "summed_mse": lambda o: (nn.MSELoss(reduction="sum"), torch.randn_like(o)),
    "bce": lambda o: (nn.BCEWithLogitsLoss(), torch.rand_like(o)),
    "weighted_bce": lambda o: (
        nn.BCEWithLogitsLoss(torch.rand_like(o[0]) + 0.2, pos_weight=torch.rand_like(o[0]) + 0.5),
        torch.rand_like(o).round(),
    ),
    "per_example": lambda o: (half_squared_error, torch.randn_like(o)),
    "per_example_log_sum_exp": lambda o: (
        lambda output, t: (output - t).flatten(1).logsumexp(1) + output.flatten(1).square().sum(1) / 8,
        torch.randn_like(o),
    ),
    "unrecognised_mean": lambda o: (lambda output, t: (output - t).cosh().mean(), torch.randn_like(o)),
}


def with_loss(model, inputs, name):
    with torch.no_grad():
        loss, targets = LOSSES[name](model(inputs))
    return model, (inputs, targets), loss


class ClassesFirst(nn.Module):
    """(n, positions, classes) to the layout that cross-entropy takes."""

    def forward(self, x):
        return x.transpose(1, 2)


class MeanOverPositions(nn.Module):
    def forward(self, x):
        return x.mean(1)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def cut(batch, sizes):
    return list(zip(*(tensor.split(sizes) for tensor in batch), strict=True))
