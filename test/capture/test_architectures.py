"""Models on which plain hooks give wrong gradients. Batch, sequence and width are all 6, so shapes tell nothing."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from loop import Net, assert_matches, normal, squared_error
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import curv

N = 6


def linear():
    return nn.Linear(N, N)


def table():
    return nn.Embedding(N, N)


def tokens(x):
    return x.argmax(-1)


def tied():
    model = Net(lambda m, x: m.head(m.table(tokens(x)).tanh()), table=table(), head=linear())
    model.head.weight = model.table.weight
    return model


def hooked():
    model = Net(lambda m, x: m.a(x), a=linear())
    model.a.register_forward_pre_hook(lambda layer, args: args[0].sin())
    model.a.register_forward_hook(lambda layer, args, output: output.tanh())
    return model


def recurrent(m, x):
    state = torch.zeros_like(x[:, 0])
    for step in x.unbind(1):
        state = m.a(state + step).tanh()
    return state


def positions(m, x):
    return m.table(torch.arange(N))


FAST = {
    "in-place activation on a view": lambda: Net(lambda m, x: m.b(m.a(x).relu_()).mul_(2), a=linear(), b=linear()),
    "overwritten input": lambda: Net(lambda m, x: m.a(x.mul_(2)), a=linear()),
    "called at every step": lambda: Net(recurrent, a=linear()),
    "called on two ranks": lambda: Net(lambda m, x: m.a(m.a(x).tanh().sum(1)), a=linear()),
    "called by keyword": lambda: Net(lambda m, x: m.a(input=x), a=linear()),
    "tied": tied,
    "user's hooks": hooked,
    "dropout": lambda: Net(lambda m, x: m.b(F.dropout(m.a(x))), a=linear(), b=linear()),
    "unused": lambda: Net(lambda m, x: (m.b(x), m.a(x))[1], a=linear(), b=linear(), c=normal(2)),
    "detached": lambda: Net(lambda m, x: m.a(x) * m.a(x.cos()).detach(), a=linear()),
    "frozen first layer": lambda: Net(lambda m, x: m.b(m.a(x)), a=linear().requires_grad_(False), b=linear()),
    "position ids (1, T)": lambda: Net(lambda m, x: (x + m.table(torch.arange(N)[None])).tanh(), table=table()),
    "position ids (T,)": lambda: Net(lambda m, x: (x + positions(m, x)).tanh(), table=table()),
    "positions, expanded": lambda: Net(lambda m, x: x * positions(m, x)[None].expand_as(x), table=table()),
    "positions, repeated": lambda: Net(lambda m, x: x * positions(m, x).repeat(len(x), 1, 1), table=table()),
    "positions, added twice": lambda: Net(lambda m, x: ((x + (p := positions(m, x))).sin() + p).sin(), table=table()),
    "checkpoint": lambda: Net(
        lambda m, x: checkpoint(lambda h: m.b(F.dropout(m.a(h))), x, use_reentrant=False), a=linear(), b=linear()
    ),
}


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight**3

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight**3, (3 * gradient * x * weight**2).sum((0, 1))


def experts(m, x):
    flat = x.flatten(0, 1)
    scores = m.router(flat).softmax(1)
    output = torch.zeros_like(flat)
    for index, expert in enumerate((m.a, m.b)):
        chosen = scores.argmax(1) == index
        output[chosen] = expert(flat[chosen]) * scores[chosen, index, None]
    return output.view_as(x)


def packed(m, x):
    lengths = 1 + tokens(x[:, 0])
    output, _ = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True, total_length=N)[0]


def sorted_inside(m, x):
    order = x[:, 0, 0].argsort()
    return m.a(x[order])[order.argsort()]


def encoder(dropout):
    layer = nn.TransformerEncoderLayer(N, 2, 8, dropout)
    return Net(lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1), layer=layer)


def pairs(m, x):
    first, second = m.a(torch.cat([x, x.cos()])[:, None]).chunk(2)
    return (first * second)[:, 0]


def windows(m, x):
    return m.a(m.norm(x.view(-1, 2, 3, N).transpose(1, 2).reshape(-1, 2, N))).view_as(x)


# The layer's first axis is not the examples.
FAST |= {
    "time-first": lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=linear()),
    "flattened": lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=linear()),
    "reordered": lambda: Net(sorted_inside, a=linear()),
    "example by example": lambda: Net(lambda m, x: torch.stack([m.a(one) for one in x]), a=linear()),
    "experts": lambda: Net(experts, router=nn.Linear(N, 2), a=linear(), b=linear()),
    "joined pairs of images": lambda: Net(pairs, a=nn.Conv2d(1, 2, 3, padding=1)),
    "windows": lambda: Net(windows, a=linear(), norm=nn.LayerNorm(N)),
    "time-first table": lambda: Net(lambda m, x: m.table(tokens(x).T).transpose(0, 1), table=table()),
}

GENERAL = {
    "attention": lambda: Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(N, 2, batch_first=True)),
    "time-first encoder": lambda: encoder(0),
    "time-first encoder with dropout": lambda: encoder(0.3),
    "lstm": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(N, 2, batch_first=True, bidirectional=True)),
    "packed gru": lambda: Net(packed, rnn=nn.GRU(N, 2)),
    "bare parameters": lambda: Net(lambda m, x: (x * m.gain).sin() * m.scalar, gain=normal(N), scalar=normal()),
    "weight reused": lambda: Net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.T), a=linear()),
    "table reused": lambda: Net(lambda m, x: m.table(tokens(x)) @ m.table.weight.T, table=table()),
    "layer on a parameter": lambda: Net(lambda m, x: x @ m.a(m.queries), a=linear(), queries=normal(N, N)),
    "layer on its own weight": lambda: Net(lambda m, x: x * m.a(m.a.weight), a=linear()),
    "scaled positions": lambda: Net(lambda m, x: (x + 2 * positions(m, x)).tanh(), table=table()),
    "overridden forward": lambda: Net(lambda m, x: m.a(x), a=Doubled(N, N)),
    "weight norm": lambda: Net(lambda m, x: m.a(x), a=parametrizations.weight_norm(linear())),
    "spectral norm": lambda: Net(lambda m, x: m.a(x), a=parametrizations.spectral_norm(linear())).eval(),
    "custom function": lambda: Net(lambda m, x: Cube.apply(x, m.weight), weight=normal(N)),
    "sparse bag": lambda: Net(lambda m, x: m.bag(tokens(x)), bag=nn.EmbeddingBag(N, 3, sparse=True)),
    "prelu and bilinear": lambda: Net(lambda m, x: m.b(m.a(x), x), a=nn.PReLU(), b=nn.Bilinear(N, N, 2)),
}


@pytest.mark.parametrize("examples", [1, 3, N])
@pytest.mark.parametrize("name", FAST)
def test_fast_route(name, examples):
    assert not assert_matches(FAST[name](), normal(examples, N, N))


@pytest.mark.parametrize("name", GENERAL)
def test_general_route(name):
    assert assert_matches(GENERAL[name](), normal(N, N, N))
    assert_matches(GENERAL[name](), normal(1, N, N))


@pytest.mark.parametrize("name", ["weight reused", "attention", "weight norm", "overridden forward"])
def test_uses_visible_in_the_graph_are_handled_without_the_check(name):
    assert assert_matches(GENERAL[name](), normal(5, N, N), check=False)


@pytest.mark.parametrize("name", ["tied", "position ids (T,)", "time-first", "weight reused", "lstm"])
def test_curvature_over_uneven_batches(name):
    model, inputs = (FAST | GENERAL)[name](), normal(9, N, N)
    targets = torch.randn_like(model(inputs))
    expected = torch.linalg.eigvalsh(oracle.gauss_newton(model, (inputs, targets), squared_error))
    batches = list(zip(inputs.split([1, N, 2]), targets.split([1, N, 2]), strict=True))
    total = curv.analyze(model, batches, squared_error).total
    assert total["H_l2"] == pytest.approx(float(expected[-1]), rel=1e-10)
    assert total["H_fro"] == pytest.approx(float(expected.norm()), rel=1e-10)


@pytest.mark.parametrize("name", ["flattened", "time-first", "experts"])
def test_other_layouts_keep_the_fast_route_without_the_check(name):
    assert not assert_matches(FAST[name](), normal(5, N, N), check=False)


def test_a_layer_that_first_runs_in_a_later_batch_is_checked():
    def forward(m, x):
        return m.a(x) if x.sum() > 0 else m.b(x.transpose(0, 1)).transpose(0, 1)

    model, positive = Net(forward, a=linear(), b=linear()), normal(N, N, N).abs()
    report = curv.analyze(model, [(positive, positive), (-positive, positive)], squared_error)
    rows = torch.cat([oracle.gradient_matrix(model, (x, positive), squared_error) for x in (positive, -positive)])
    top = torch.linalg.eigvalsh(rows.T.cov(correction=0))[-1]
    assert (report.total.route, report.total["sigma_l2"]) == ("fast", pytest.approx(float(top), rel=1e-10))


def test_a_mask_that_all_examples_share_is_no_interaction():
    model = Net(lambda m, x, mask: (m.a(x) + mask).softmax(-1), a=linear())
    assert not assert_matches(model, (normal(N, N, N), normal(N, N)))


def test_a_state_with_the_batch_on_its_second_axis():
    model = Net(lambda m, x, state: m.rnn(x, state)[0], rnn=nn.GRU(N, 2, batch_first=True))
    assert assert_matches(model, (normal(N, 3, N), normal(1, N, 2)))


def test_a_model_that_sorts_its_batch_is_checked_on_each():
    model, inputs = FAST["reordered"](), normal(2 * N, N, N)
    inputs[:N] = inputs[inputs[:N, 0, 0].argsort()]
    expected = oracle.gradient_matrix(model, (inputs, inputs), squared_error).T.cov(correction=0)
    report = curv.analyze(model, [(part, part) for part in inputs.split(N)], squared_error)
    assert report.total["sigma_l2"] == pytest.approx(float(torch.linalg.eigvalsh(expected)[-1]), rel=1e-10)


def test_lengths_that_must_stay_sorted():
    def forward(m, x, lengths):
        return m.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0]

    assert assert_matches(Net(forward, rnn=nn.GRU(N, 2)), (normal(N, N, N), torch.arange(N, 0, -1)))


@pytest.mark.parametrize("as_step", [False, True])
def test_the_cost_of_the_general_route_is_linear_in_the_batch_size(as_step):
    def backpropagated_examples(size):
        def forward(m, x):
            output = (x * m.gain).sin()
            output.register_hook(lambda gradient: sizes.append(len(gradient)))
            return output

        model, batch, sizes = Net(forward, gain=normal(3)), (normal(size, 3), normal(size, 3)), []
        form = {"training_step": lambda b: F.mse_loss(model(b[0]), b[1])} if as_step else {"loss": F.mse_loss}
        found = curv.per_example_grads(model, batch, **form)["gain"]
        total = sum(sizes)
        torch.testing.assert_close(found, oracle.per_example_grads(model, batch, F.mse_loss)["gain"])
        return total

    assert backpropagated_examples(24) <= 2.2 * backpropagated_examples(12)
