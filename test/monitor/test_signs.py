"""Parameters without a rule are measured by one extra backward pass, with a sign on each example."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from loop import Net, gradients, normal
from monitored import counted_passes
from torch import nn

import curv
from curv._monitor.planner import Planner

pytestmark = pytest.mark.filterwarnings("error:curv.Monitor")
CHECKED = 4  # backward passes of a first step: two for the owners, one with signs, and the user's


def signs_of(count):
    return torch.tensor([1.0, -1.0] * (count // 2) + [0.0] * (count % 2))


@pytest.fixture(autouse=True)
def _known_signs(monkeypatch):
    monkeypatch.setattr(Planner, "_signs", lambda self, live: signs_of(live.examples))


def losses_of(output):
    return (getattr(output, "logits", output) - 3).square().flatten(1).mean(1)


def moments(rows):
    """‖∇L‖² and tr Σ as the signs give them, from each example's own gradient."""
    count, rows = len(rows), rows.reshape(len(rows), -1)
    variance = (signs_of(count).double() @ rows).square().sum() / (count // 2 * 2)
    return torch.stack([rows.mean(0).square().sum() - variance / count, variance])


def passes_over(model, names, batches):
    """Each step's backward passes. Its moments must be the oracle's, and its gradients those without a Monitor."""
    passes, twin = [], copy.deepcopy(model)
    with curv.Monitor(model) as monitor:
        for step, x in enumerate(batches):
            for each in (model, twin):
                each.zero_grad()
                each.step = step
            rows = gradients(twin, losses_of(twin(x)))
            losses_of(twin(x)).mean().backward()
            with counted_passes() as counted:
                losses_of(model(x)).mean().backward()
            passes.append(len(counted))
            monitor.step()
            state = monitor.state_dict()
            found = dict(zip(state["parameters"], state["window"][step]["moments"], strict=True))
            for name in names:
                assert found[name] == pytest.approx(moments(rows[name]).tolist(), rel=1e-9, abs=1e-20), (step, name)
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                assert torch.equal(ours.grad, theirs.grad)
    return passes


def sequences(*shapes):
    return [normal(examples, length, 4) for examples, length in shapes or [(6, 6), (6, 3), (5, 10), (2, 2)]]


def attention():
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)).double()
    return model, [name for name, _ in model.named_parameters() if "self_attn" in name], sequences()


def recurrent():
    def forward(m, x):
        states, last = m.rnn(m.a(x))
        return states.sum(1) + last[0]

    model = Net(forward, a=nn.Linear(4, 4), rnn=nn.GRU(4, 3, batch_first=True))
    return model, [name for name, _ in model.named_parameters() if "rnn" in name], sequences((6, 3), (5, 3))


def own_norm(m, x):
    return m.b(F.layer_norm(m.a(x), (4,), 1 + m.gain, m.shift) * m.log_scale.exp())


def normed(forward=own_norm):
    parts = {"gain": normal(4), "shift": normal(4), "log_scale": normal()}
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), **parts), list(parts), sequences()


def tied_head():
    model = Net(
        lambda m, ids: F.linear(m.a(m.words(ids)).tanh(), m.words.weight), words=nn.Embedding(7, 4), a=nn.Linear(4, 4)
    )
    return model, ["words.weight"], [torch.randint(7, shape) for shape in [(6, 6), (5, 3)]]


def first_layer_by_hand():
    model = Net(lambda m, x: m.a((x @ m.weight.T).tanh()), weight=normal(3, 4), a=nn.Linear(3, 2))
    return model, ["weight"], sequences()


def vit():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=4, patch_size=2)).double()
    names = [f"vit.embeddings.{name}" for name in ("cls_token", "position_embeddings")]
    return model, names, [normal(count, 3, 4, 4) for count in (5, 8, 3)]


def relative_positions():
    def forward(m, x):
        places = torch.arange(x.shape[1])
        scores = m.a(x) @ x.mT + m.table((places - places[:, None]).abs())[..., 0]
        return m.b(scores.softmax(2) @ x)

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), table=nn.Embedding(8, 1))
    return model, ["table.weight"], sequences((6, 3), (5, 5), (4, 8))


@pytest.mark.parametrize(
    "problem", [attention, recurrent, normed, tied_head, first_layer_by_hand, vit, relative_positions]
)
def test_after_the_check_a_step_has_one_extra_pass_whatever_its_sizes(problem):
    model, names, batches = problem()
    first, *later = passes_over(model, names, batches[:3])
    assert first >= CHECKED and set(later) == {2}


def test_a_loop_over_a_cell():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return m.b(state)

    model = Net(forward, cell=nn.GRUCell(4, 3), b=nn.Linear(3, 2))
    assert passes_over(model, ["cell.weight_hh", "cell.bias_ih"], sequences((6, 3), (5, 3)))[1:] == [2]


def scaled_by_gain(forward):
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), gain=normal(4))


def test_complex_numbers():
    def forward(m, x):
        return m.b(torch.fft.irfft(torch.fft.rfft(m.a(x)) * torch.view_as_complex(m.filter)))

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), filter=normal(3, 2))
    assert passes_over(model, ["filter"], sequences((6, 6), (5, 3)))[1:] == [2]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_complex_parameter_in_the_optimizers_coordinates_is_two_real_ones(kind):
    def forward(m, x):
        weights = m.filter if m.filter.is_complex() else torch.view_as_complex(m.filter)
        return m.b(torch.fft.irfft(torch.fft.rfft(x) * weights))

    found = []
    for view in (torch.view_as_complex, torch.clone):
        torch.manual_seed(0)
        model = Net(forward, b=nn.Linear(4, 2), filter=view(normal(3, 2)))
        optimizer = kind(model.parameters())
        with curv.Monitor(model, optimizer=optimizer) as monitor:
            for _ in range(13):
                optimizer.zero_grad()
                for x in normal(2, 6, 4):
                    losses_of(model(x)).mean().backward()
                model.filter.grad = model.filter.grad.resolve_conj()
                monitor.step()
                optimizer.step()
        assert monitor.skipped_steps == 1  # before the optimizer's first
        found.append(monitor.per_parameter["filter"].value)
    assert found[0] == pytest.approx(found[1], rel=1e-9)


def test_the_same_operations_wired_differently():
    def forward(m, x):
        first = m.a(x) * (m.gain if m.step == 1 else x.new_ones(4))
        return m.b(first.tanh() * m.gain)

    assert passes_over(scaled_by_gain(forward), ["gain"], sequences())[1:] == [2, 2, 2]


def joined(m, x):
    lengths = [3, 3, 3, 3] if m.step == 0 else [9, 1, 1, 1]
    tokens = m.first(torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])).tanh()
    return m.b(torch.stack([part.mean(0) for part in tokens.split(lengths)]))


def pooled(pool, m, x):
    lengths = torch.tensor([3, 3, 3, 3] if m.step == 0 else [9, 1, 1, 1])
    tokens = m.first(torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])).tanh()
    return m.b(pool(torch.eye(4).double().repeat_interleave(lengths, 1), tokens))


def frames_first(m, x):
    frames = x.unflatten(1, (-1, 3)).transpose(0, 1)
    return m.b(m.first(frames.reshape(-1, 4)).tanh().view(frames.shape).mean((0, 2)))


@pytest.mark.parametrize("has_rule", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        joined,
        frames_first,
        partial(pooled, torch.matmul),
        partial(pooled, lambda members, tokens: F.linear(tokens.T, members).T),
        partial(pooled, lambda members, tokens: (members[:, :, None] * tokens).sum(1)),
        partial(pooled, lambda members, tokens: (tokens[:, 0] + members.log()).softmax(1) @ tokens),
    ],
)
def test_a_layout_that_is_regular_by_chance_in_the_first_batch(forward, has_rule):
    first = nn.Linear(4, 4, bias=False) if has_rule else Net(lambda m, x: x @ m.weight, weight=normal(4, 4))
    model = Net(lambda m, x: forward(m, x.flatten(1, 2)), first=first, b=nn.Linear(4, 2))
    with curv.Monitor(model) as monitor:
        for step in range(2):
            model.step = step
            losses = losses_of(model(normal(4, 3 if model.step or forward is not frames_first else 1, 3, 4)))
            rows = gradients(model, losses)["first.weight"]
            model.zero_grad()
            losses.mean().backward()
            monitor.step()
    expected = rows.var(0).sum() if has_rule else moments(rows)[1]
    assert monitor.state_dict()["window"][1]["moments"][0][1] == pytest.approx(float(expected), rel=1e-9)


def test_an_order_that_depends_on_the_data():
    def forward(m, x):
        order = x[:, 0, 0].argsort()
        return m.b((x[order] * m.gain).tanh()[order.argsort()])

    batches = sequences((6, 3), (6, 3))
    batches[0][:, 0, 0] = torch.arange(6)
    assert passes_over(Net(forward, b=nn.Linear(4, 2), gain=normal(4)), ["gain"], batches)[1:] == [2]


def test_a_penalty_on_the_parameter_is_no_noise():
    def forward(m, x):
        return m.b((m.a(x) * m.gain).tanh())

    model, (x, *_) = scaled_by_gain(forward), sequences()
    expected = moments(gradients(model, losses_of(model(x)) + model.gain.square().sum())["gain"])
    with curv.Monitor(model, params="gain") as monitor:
        for _ in range(3):
            model.zero_grad()
            (losses_of(model(x)).mean() + model.gain.square().sum()).backward()
            monitor.step()
    assert [step["moments"][0] for step in monitor.state_dict()["window"]] == [pytest.approx(expected.tolist())] * 3
