"""The checks that read how the model's output becomes the loss."""

import pytest
import torch
import torch.nn.functional as F
from followed import followed
from torch import nn

from curv._checks import run_checks
from curv._graph.broadcasts import broadcast_in
from curv._graph.graph import edge_of
from curv._graph.loss_part import LossPart, head_of, operation_of, squashed_logits, unnormalised_likelihood

N = 6
LABELS, ROWS = torch.arange(N) % 3, torch.arange(N)
HOT, VALUES = F.one_hot(LABELS).float(), torch.linspace(0, 1, N)


def scores(width=3):
    return nn.Linear(4, width)(nn.Linear(4, 4)(torch.randn(N, 4)).relu())


def faults(loss):
    part = LossPart([edge_of(loss)])
    squashed, unnormalised, broadcast = squashed_logits(part), unnormalised_likelihood(part), broadcast_in(part)
    found = [squashed and operation_of(squashed[0]), unnormalised and "nll", broadcast and broadcast.after]
    return [each for each in found if each]


def pairs(values):
    return values - values.T


def ctc(log_probabilities):
    return F.ctc_loss(log_probabilities.view(N, 1, 3), torch.tensor([[1, 2]]), (N,), (2,))


FAULTY = [
    (lambda: F.cross_entropy(scores().softmax(1), LABELS), "Softmax"),
    (lambda: F.cross_entropy(scores().softmax(1) / 2, HOT, label_smoothing=0.1), "Softmax"),
    (lambda: F.cross_entropy(torch.stack([scores().softmax(1), scores().softmax(1)]).mean(0), LABELS), "Softmax"),
    (lambda: F.cross_entropy(scores().view(2, 3, 3).softmax(2)[:, 1:].mT, LABELS[:4].view(2, 2)), "Softmax"),
    (lambda: -torch.distributions.Categorical(logits=scores().softmax(1)).log_prob(LABELS).mean(), "Softmax"),
    (lambda: -(HOT * (scores().softmax(1).softmax(1) + 1e-8).log()).sum(), "Softmax"),
    (lambda: F.nll_loss(F.dropout(scores().relu()).log_softmax(1), LABELS), "Relu"),
    (lambda: F.cross_entropy(scores().tanh().double(), LABELS), "Tanh"),
    (lambda: F.cross_entropy(scores().sigmoid(), LABELS) + scores().square().mean(), "Sigmoid"),
    (lambda: F.binary_cross_entropy_with_logits(scores(1).sigmoid()[:, 0], VALUES), "Sigmoid"),
    (lambda: F.binary_cross_entropy_with_logits(scores().log_softmax(1), HOT), "LogSoftmax"),
    (lambda: F.binary_cross_entropy(scores().relu().sigmoid(), HOT), "Relu"),
    (lambda: F.nll_loss(scores(), LABELS), "nll"),
    (lambda: F.nll_loss(scores().softmax(1), LABELS, reduction="none").mean() / 4, "nll"),
    (lambda: F.nll_loss(nn.Conv2d(1, 3, 1)(torch.randn(1, 1, 2, 3)), LABELS.view(1, 2, 3)), "nll"),
    (lambda: F.nll_loss(scores() @ nn.Parameter(torch.eye(3)) + nn.Parameter(torch.zeros(3)), LABELS), "nll"),
    (lambda: -scores()[ROWS, LABELS].mean(), "nll"),
    (lambda: F.kl_div(scores(), HOT, reduction="batchmean"), "nll"),
    (lambda: ctc(scores()), "nll"),
    (lambda: (scores(1) - VALUES).square().mean(), (N, N)),
    (lambda: (0.5 * (VALUES[:, None] - scores(1)[:, 0]) ** 2).sum(1).mean().sqrt(), (N, N)),
    (lambda: F.mse_loss(scores(1), VALUES), (N, N)),
    (lambda: F.l1_loss(scores(1), VALUES), (N, N)),
    (lambda: F.smooth_l1_loss(scores().gather(1, LABELS[:, None]), VALUES), (N, N)),
    (lambda: F.huber_loss(scores(1), scores(1)[:, 0]), (N, N)),
    (lambda: F.mse_loss(nn.Conv2d(1, 1, 1)(torch.randn(N, 1, 2, 3)), torch.randn(N, 2, 3)), (N, N, 2, 3)),
    (lambda: (F.cross_entropy(scores(), LABELS, reduction="none") * VALUES[:, None]).mean(), (N, N)),
    (lambda: -(VALUES * (p := scores(1).sigmoid()).log() + (1 - VALUES) * (1 - p).log()).mean(), (N, N)),
]
HEALTHY = [
    lambda: F.cross_entropy(scores(), LABELS),
    lambda: F.cross_entropy(scores().log_softmax(1), LABELS),
    lambda: F.cross_entropy(30 * (scores() / 30).tanh(), LABELS),
    lambda: F.cross_entropy(scores().softmax(1).log(), LABELS),
    lambda: F.cross_entropy(scores(12).relu().view(N, 3, 4).mean(2), LABELS),  # SqueezeNet
    lambda: F.cross_entropy(scores().relu() @ scores().relu().T / 0.1, ROWS),
    lambda: F.cross_entropy(scores().relu().softmax(1)[:, :1] * scores(), LABELS),  # a mixture's gate
    lambda: F.cross_entropy(scores() + scores().relu(), LABELS),
    lambda: F.binary_cross_entropy(scores().sigmoid(), HOT),
    lambda: F.kl_div((scores() / 2).log_softmax(1), scores().softmax(1), reduction="batchmean"),
    lambda: F.nll_loss((s := scores()) - s.logsumexp(1, keepdim=True), LABELS),
    lambda: F.nll_loss(s := scores(), LABELS) + s.logsumexp(1).mean(),
    lambda: F.nll_loss((scores().softmax(1) / 2 + scores().softmax(1) / 2).log(), LABELS),
    lambda: nn.AdaptiveLogSoftmaxWithLoss(16, 3, [2])(scores(16), LABELS).loss,
    lambda: ctc(scores().log_softmax(1)),
    lambda: -scores(1).mean(),  # a critic
    lambda: -(scores().softmax(1) * HOT).sum(),  # an expected reward
    lambda: -F.cosine_similarity(scores(), HOT).mean(),
    lambda: F.mse_loss(scores(1)[:, 0], VALUES),
    lambda: (scores(N) - VALUES[:, None]).square().mean(),
    lambda: ((s := scores(N)) - s.mean(1, keepdim=True)).square().mean(),
    lambda: (scores(N) * scores(1)).square().mean(),
    lambda: (pairs(scores(1)) - pairs(VALUES[:, None])).square().mean(),
    lambda: (scores(1) - VALUES).abs().mean() - pairs(scores(1)).abs().mean() / 2,  # the energy distance
    lambda: (scores(1) - VALUES).square().min(1).values.mean(),  # Chamfer's
    lambda: (-(scores(1) - VALUES).square()).exp().mean(),
    lambda: (1 - scores(1) + scores(1).T).relu().mean(),
    lambda: ((scores()[:, None] - HOT).square().sum(2) * torch.eye(N)).sum(),
    lambda: F.cross_entropy(-(scores()[:, None] - scores()).square().sum(2), ROWS),
    lambda: ((scores(1) * torch.eye(N)).sum(0) - VALUES).square().mean(),
    lambda: (scores(N) * nn.Parameter(torch.ones(N))).square().mean(),
]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("loss", "fault"), FAULTY)
def test_a_faulty_loss_in_any_spelling(loss, fault):
    assert faults(loss()) == [fault]


@pytest.mark.parametrize("loss", HEALTHY)
def test_a_healthy_loss(loss):
    assert faults(loss()) == []


@pytest.mark.parametrize(
    ("loss", "classes", "is_plain_mean", "has_layer"),
    [
        (lambda: F.cross_entropy(scores(), LABELS) / 4, 3, True, True),
        (lambda: F.cross_entropy(scores().log_softmax(1), LABELS), 3, True, True),
        (lambda: F.cross_entropy(scores(), LABELS, reduction="sum"), 3, False, True),
        (lambda: F.cross_entropy(scores() * 2, LABELS) + scores().square().mean(), 3, False, False),
        (lambda: F.binary_cross_entropy(scores(1).sigmoid()[:, 0], VALUES), 2, True, True),
        (lambda: F.mse_loss(scores(1)[:, 0], VALUES), 0, False, True),
        (lambda: F.mse_loss(scores()[ROWS, LABELS], VALUES), 0, False, False),
    ],
)
def test_the_head(loss, classes, is_plain_mean, has_layer):
    head = head_of(LossPart([edge_of(loss())]))
    assert (head.classes, head.is_plain_mean, head.layer is not None) == (classes, is_plain_mean, has_layer)


def results(folder, loss, steps=3, width=3):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, width))

    def train():
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(torch.randn(N, 4))).backward()
            optimizer.step()

    return run_checks(followed(folder, train))


def test_a_finding_has_its_numbers_its_layer_and_its_line(tmp_path):
    (found,) = results(tmp_path, lambda output: F.cross_entropy(output.softmax(1), LABELS)).findings
    assert (found.check, found.step, found.layer, found.is_certain) == ("squashed-logits", 0, "2", True)
    best = torch.tensor([1.0, 0, 0]).softmax(0)[0]
    assert f"over {best:.3f}" in found.evidence and "test_loss_checks.py:" in found.source


def test_a_broadcast_gives_both_shapes(tmp_path):
    (found,) = results(tmp_path, lambda output: (output - VALUES).square().mean(), width=1).findings
    assert found.check == "loss-broadcast" and "[6, 1] to [6, 6]" in found.evidence


class Hidden(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.clone())
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda output: F.nll_loss(output, LABELS), ["nll-on-logits"]),
        (lambda output: F.nll_loss(Hidden.apply(output), LABELS), ["nll-on-logits"]),
        (lambda output: F.nll_loss(Hidden.apply(output.log_softmax(1)), LABELS), []),
        (lambda output: -(HOT * output).sum(1).mean(), ["nll-on-logits"]),
        (lambda output: (output * (output - HOT).detach()).mean(), []),  # a surrogate for the squared error
    ],
)
def test_an_unbounded_likelihood_hides_its_effects(tmp_path, loss, expected):
    assert [found.check for found in results(tmp_path, loss, steps=60).findings] == expected
