"""Parameters without a rule get their signed gradients within the user's own backward pass, wherever that is safe."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import ranks
import torch
import torch.nn.functional as F
import transformers
from loop import Net, gradients, normal
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import curv
from curv import _torch
from curv._monitor import junctions, matrix_products
from curv._monitor.trust import Trust

pytestmark = pytest.mark.filterwarnings("error:curv.Monitor")
HAS_JUNCTIONS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
needs_junctions = pytest.mark.skipif(not HAS_JUNCTIONS, reason="torch hides checkpoints")
CHECKED = 4  # backward passes of a first step: two for the owners, one with signs, and the user's


def signs_of(count):
    return torch.tensor([1.0, -1.0] * (count // 2) + [0.0] * (count % 2))


@pytest.fixture(autouse=True)
def _known_signs(monkeypatch):
    monkeypatch.setattr(Trust, "_signs", lambda self, live: signs_of(live.examples))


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
            passes.append(0)
            output = model(x)
            getattr(output, "logits", output).register_hook(lambda _: passes.append(passes.pop() + 1))
            losses_of(output).mean().backward()
            monitor.step()
            state = monitor.state_dict()
            found = dict(zip(state["parameters"], state["window"][step]["moments"], strict=True))
            for name in names:
                assert found[name] == pytest.approx(moments(rows[name]).tolist(), rel=1e-9, abs=1e-20), (step, name)
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                assert torch.equal(ours.grad, theirs.grad)
    if not HAS_JUNCTIONS:
        pytest.skip("the values are right, but this torch always takes a whole pass")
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
def test_after_the_check_a_step_has_one_backward_pass_whatever_its_sizes(problem):
    model, names, batches = problem()
    first, *later = passes_over(model, names, batches[:3])
    assert first >= CHECKED and set(later) == {1}


def looped(advance, **parts):
    def forward(m, x):
        state = x.new_zeros(len(x), 3)
        for step in x.unbind(1):
            state = advance(m, step, state)
        return m.b(state)

    return Net(forward, b=nn.Linear(3, 2), **parts)


def cell(kind, **options):
    model = looped(lambda m, x, h: m.cell(x, h), cell=kind(4, 3, **options))
    return model, [name for name, _ in model.named_parameters() if "cell" in name]


def by_hand(advance):
    return looped(advance, u=normal(4, 3), w=normal(3, 3), c=normal(3)), ["u", "w", "c"]


@pytest.mark.parametrize("most_waiting", [matrix_products._MOST_WAITING, 100])
@pytest.mark.parametrize(
    "problem",
    [
        partial(cell, nn.RNNCell),
        partial(cell, nn.GRUCell),
        partial(cell, nn.GRUCell, bias=False),
        partial(by_hand, lambda m, x, h: torch.addmm(m.c, x, m.u).tanh() + (h @ m.w).sin() + F.linear(h, m.w, m.c)),
    ],
)
def test_a_loop_of_matrix_products_has_one_backward_pass(monkeypatch, problem, most_waiting):
    monkeypatch.setattr(matrix_products, "_MOST_WAITING", most_waiting)
    assert passes_over(*problem(), sequences((6, 9), (5, 9), (3, 9)))[1:] == [1, 1]


def test_a_loop_of_other_operations_takes_a_whole_pass():
    problem = by_hand(lambda m, x, h: (x @ m.u + h @ m.w).tanh() * m.c)
    assert passes_over(*problem, sequences((6, 9), (5, 9)))[1:] == [2]


def test_a_recurrent_layer_on_the_data_of_which_one_direction_is_hardly_read():
    rnn = nn.GRU(4, 3, batch_first=True, bidirectional=True)
    model = Net(lambda m, x: m.b(m.rnn(x)[0][:, -1]), rnn=rnn, b=nn.Linear(6, 2))
    assert passes_over(model, ["rnn.weight_hh_l0", "rnn.weight_ih_l0_reverse"], sequences((6, 9), (5, 9)))[1:] == [1]


@needs_junctions
def test_a_hook_that_overwrites_waiting_backprops_costs_one_step():
    def advance(m, x, h):
        (driven := (x @ m.u + m.c).sin()).register_hook(lambda gradient: gradient.mul_(0.5) if m.step else None)
        return (driven + h @ m.w).tanh()

    model, x, passes = by_hand(advance)[0], normal(6, 9, 4), []
    model.c.requires_grad_(False)
    with curv.Monitor(model) as monitor, pytest.warns(match="changed a gradient in place"):
        for model.step in range(3):
            passes.clear()
            model.zero_grad()
            (output := model(x)).register_hook(lambda _: passes.append(1))
            losses_of(output).mean().backward()
            monitor.step()
    assert (monitor.skipped_steps, len(passes)) == (1, 2)


def test_only_the_first_of_a_loops_lengths_pays_for_finding_its_junctions():
    assert passes_over(*cell(nn.GRUCell), sequences((6, 9), (6, 8), (5, 9), (5, 8)))[2:] == [1, 2]


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: torch.addmm(m.c, x, m.u, alpha=1 + m.step),
        lambda m, x: torch.addmm(m.c, x, m.u, beta=1 + m.step),
        lambda m, x: torch.addmm(m.one, x, m.u) + m.c,
        lambda m, x: torch.addmm(m.c.exp(), x, m.u),
        lambda m, x: torch.addmm(x[:, :3], x, m.u) + m.c,
        lambda m, x: torch.addmm(m.c, x.to_sparse(), m.u),
        lambda m, x: (m.u.T @ x.T).T + m.c,
        lambda m, x: checkpoint(F.linear, x, m.u.T, m.c, use_reentrant=False),
        lambda m, x: checkpoint(torch.addmm, m.c, x, m.u, use_reentrant=False),
    ],
)
def test_the_forms_of_a_matrix_product(product):
    model = Net(
        lambda m, x: m.b(product(m, x).tanh() + 0 * m.one),
        b=nn.Linear(3, 2),
        u=normal(4, 3),
        c=normal(3),
        one=normal(1),
    )
    passes_over(model, ["u", "c", "one"], [normal(examples, 4) for examples in (6, 5, 3, 4)])


def under_ddp(rank, world_size):
    results = []
    for most in (junctions._MOST, -1):
        junctions._MOST = most  # each rank is a process of its own
        torch.manual_seed(0)
        model, passes = DistributedDataParallel(attention()[0]), []
        with curv.Monitor(model) as monitor:
            for x in normal(3, world_size, 4, 3, 4):
                passes.clear()
                model.zero_grad()
                (output := model(x[rank])).register_hook(lambda _, passes=passes: passes.append(1))
                losses_of(output).mean().backward()
                monitor.step()
        results.append((len(passes), monitor.noise_scale.value))
    return results


@needs_junctions
def test_ranks_give_what_whole_passes_give():
    for (few, found), (many, expected) in ranks.run(under_ddp):
        assert (few, many) == (1, 2)
        assert found == pytest.approx(expected, rel=1e-9)


def saved_on_the_cpu(block, h):
    with torch.autograd.graph.save_on_cpu():
        return block(h)


@pytest.mark.parametrize(
    ("wrapped", "passes"),
    [
        pytest.param(partial(checkpoint, use_reentrant=False), 1, id="checkpoint"),
        pytest.param(
            partial(checkpoint, partial(checkpoint, use_reentrant=False), use_reentrant=False), 1, id="nested"
        ),
        pytest.param(saved_on_the_cpu, 2, id="other hooks"),
    ],
)
def test_hooks_on_saved_tensors_that_come_and_go(wrapped, passes):
    def forward(m, x):
        def block(h):
            return F.layer_norm(h, (4,), 1 + m.gain, m.shift) * m.log_scale.exp()

        return m.b(wrapped(block, m.a(x)) if m.step == 2 else block(m.a(x)))

    assert passes_over(*normed(forward))[1:] == [1, passes if _torch._CHECKPOINTS_ARE_KNOWN else 2, 1]


@pytest.mark.parametrize("reentrant", [False, True])
@needs_junctions
def test_a_checkpointed_block_with_dropout_runs_as_often_as_without_a_monitor(reentrant):
    def forward(m, x):
        return checkpoint(m.block, m.a(x), use_reentrant=reentrant)

    found, runs = [], []
    for monitored in (False, True):
        torch.manual_seed(0)
        model = Net(forward, a=nn.Linear(4, 4), block=nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True))
        model.block.register_forward_pre_hook(lambda *_: runs.append(1))
        with curv.Monitor(model) if monitored else nullcontext() as monitor:
            for x in normal(3, 6, 3, 4):
                runs.clear()
                model.zero_grad()
                losses_of(model(x)).mean().backward()
                if monitor:
                    monitor.step()
                    assert not monitor.skipped_steps
        found.append(torch.cat([*(p.grad.flatten() for p in model.parameters()), normal(1)]))
        assert len(runs) == (2 if _torch._CHECKPOINTS_ARE_KNOWN or not monitored else 3)
    assert torch.equal(*found)


def test_a_retained_gradient_is_not_added_to_twice():
    def forward(m, x):
        gains.append(1 + m.gain)
        if m.step == 2:
            gains[-1].retain_grad()
        return m.b(F.layer_norm(m.a(x), (4,), gains[-1], m.shift) * m.log_scale.exp())

    gains = []
    model, names, batches = normed(forward)
    assert passes_over(model, names, batches[:3])[1:] == [1, 1]
    assert torch.equal(gains[-1].grad, model.gain.grad)


def scaled_by_gain(forward):
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), gain=normal(4))


def test_a_hook_on_the_output_counts_once():
    def forward(m, x):
        scaled = m.a(x) * m.gain
        scaled.register_hook(lambda gradient: 2 * gradient)
        return m.b(scaled.tanh())

    assert passes_over(scaled_by_gain(forward), ["gain"], sequences((6, 6), (5, 3)))[1:] == [1]


def test_a_parameter_that_gets_a_hook_takes_a_whole_pass():
    def forward(m, x):
        if m.step == 2 and not m.gain._backward_hooks:
            m.gain.register_hook(lambda gradient: gradient * torch.arange(4))
        return m.b((m.a(x) * m.gain).tanh())

    assert passes_over(scaled_by_gain(forward), ["gain"], sequences()[:3])[1:] == [1, 2]


@pytest.mark.parametrize("on_parameter", [False, True])
def test_a_hook_that_adds_noise_draws_what_it_draws_without_a_monitor(on_parameter):
    def forward(m, x):
        gain = m.gain if on_parameter else m.gain.exp()
        if m.step and not gain._backward_hooks:
            gain.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
        return m.b((m.a(x) * gain).tanh())

    found = []
    for monitored in (False, True):
        torch.manual_seed(0)
        model = scaled_by_gain(forward)
        with curv.Monitor(model) if monitored else nullcontext() as monitor:
            for step in range(3):
                model.step = step
                model.zero_grad()
                losses_of(model(normal(6, 4))).mean().backward()
                if monitor:
                    monitor.step()
        found.append(torch.cat([model.gain.grad, normal(1)]))
    assert torch.equal(*found)


def test_complex_numbers_take_a_whole_pass():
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


def test_a_hook_on_the_node_is_found_out_by_the_whole_pass():
    def forward(m, x):
        scaled = m.a(x) * m.gain
        scaled.grad_fn.register_hook(lambda parts, _: (parts[0], None if parts[1] is None else 2 * parts[1]))
        return m.b(scaled.tanh())

    assert passes_over(scaled_by_gain(forward), ["gain"], sequences())[1:] == [2, 2, 2]


def test_the_same_operations_wired_differently():
    def forward(m, x):
        first = m.a(x) * (m.gain if m.step == 1 else x.new_ones(4))
        return m.b(first.tanh() * m.gain)

    assert passes_over(scaled_by_gain(forward), ["gain"], sequences())[1:] == [2, 1, 1]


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


@pytest.mark.parametrize("autocast", [False, True])
@needs_junctions
def test_adam_micro_batches_and_autocast_give_what_whole_passes_give(monkeypatch, autocast):
    def run(most):
        monkeypatch.setattr(junctions, "_MOST", most)
        torch.manual_seed(0)
        model, passes = attention()[0].float(), []
        optimizer = torch.optim.Adam(model.parameters())
        losses_of(model(torch.randn(4, 3, 4))).mean().backward()
        optimizer.step()
        with curv.Monitor(model, optimizer=optimizer) as monitor:
            for step in torch.randn(12, 2, 4, 3, 4):
                optimizer.zero_grad()
                passes.clear()
                for x in step:
                    with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
                        output = model(x)
                    output.register_hook(lambda _: passes.append(1))
                    losses_of(output.float()).mean().backward()
                monitor.step()
                optimizer.step()
        return len(passes), torch.tensor([step["moments"] for step in monitor.state_dict()["window"]])

    (few, found), (many, expected) = run(junctions._MOST), run(-1)
    assert (few, many) == (2, 4)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
