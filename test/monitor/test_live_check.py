"""With no probe, the Monitor is right on the graph as it finds it, or says why it cannot measure."""

import copy
import math
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from loop import Net, gradients, normal
from monitored import counted_passes, examples, hooks_in, mlp, noise_scale
from torch import nn

import curv

pytestmark = pytest.mark.filterwarnings("error:curv.Monitor")


def repeated(model, loss, steps):
    """A monitor that has seen the same step so many times, over which its random signs average out."""
    with curv.Monitor(model, window=steps) as monitor:
        for _ in range(steps):
            model.zero_grad()
            loss().backward()
            monitor.step()
    return monitor


def assert_covers(monitor, rows):
    """What a rule serves is exact, and the rest has the truth in an interval that is not wide."""
    assert (monitor.left_out, monitor.skipped_steps) == ({}, 0)
    rows = {name: each.flatten(1).double() if each.ndim > 1 else each[:, None] for name, each in rows.items()}
    found, expected = monitor.noise_scale, noise_scale(rows)
    assert found.low / 1.02 <= expected <= 1.02 * found.high < 1.8 * found.low


SMALL = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LANGUAGE_MODELS = {
    "opt": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(**SMALL, ffn_dim=8, word_embed_proj_dim=8)),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SMALL, intermediate_size=4, num_key_value_heads=2, num_local_experts=3)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=8, d_kv=2, d_ff=8, num_layers=1, decoder_start_token_id=0)
    ),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_whose_length_is_the_batch_size(name):
    model, ids = LANGUAGE_MODELS[name]().eval(), torch.randint(3, 8, (6, 6))
    batch = {"input_ids": ids, "labels": torch.full_like(ids, 2)}
    logits, shift = model(**batch).logits, name != "t5"
    losses = F.cross_entropy(logits[:, : 6 - shift].mT, batch["labels"][:, shift:], reduction="none").mean(1)
    assert_covers(repeated(model, lambda: model(**batch).loss, 25), gradients(model, losses))


def test_a_table_that_all_examples_share_is_not_checked_at_every_step():
    model, ids, counts = LANGUAGE_MODELS["t5"]().eval(), torch.randint(3, 8, (4, 4)), []
    with counted_passes() as passes:
        repeated(model, lambda: counts.append(len(passes)) or model(input_ids=ids, labels=ids).loss, 3)
    assert counts[1] >= 4 and counts[2] - counts[1] == len(passes) - counts[2] == 2


def test_identical_examples_have_no_noise_in_a_table_of_relative_positions():
    model, ids = LANGUAGE_MODELS["t5"]().double().eval(), torch.randint(3, 8, (1, 4)).repeat(4, 1)
    monitor = repeated(model, lambda: model(input_ids=ids, labels=ids).loss, 1)
    assert len(monitor.per_parameter) == len(list(model.parameters()))
    assert max(abs(size.value) for size in monitor.per_parameter.values()) < 1e-4


def vit():
    config = transformers.ViTConfig(**SMALL, intermediate_size=8, image_size=4, patch_size=2, num_labels=3)
    return transformers.ViTForImageClassification(config).double(), normal(7, 3, 4, 4)


def attention():
    parts = {"a": nn.MultiheadAttention(4, 2, batch_first=True), "rnn": nn.LSTM(4, 3, batch_first=True)}
    return Net(lambda m, x: m.rnn(m.a(x, x, x)[0])[0][:, -1], **parts), normal(7, 5, 4)


def awkward():
    def forward(m, x):
        x = F.linear(m.reused(x).tanh(), m.reused.weight) * m.bare
        return m.flat(x.reshape(-1, 1)).view_as(x)

    return Net(forward, reused=nn.Linear(3, 3), flat=nn.Linear(1, 1), bare=normal(3)), 1 + normal(7, 3) / 2


@pytest.mark.parametrize("problem", [vit, attention, awkward])
@pytest.mark.parametrize("penalty", [0, 0.01])
def test_parameters_without_a_rule_and_a_penalty(problem, penalty):
    model, x = problem()

    def loss(reduction="mean"):
        output = model(x)
        value = F.cross_entropy(getattr(output, "logits", output), torch.zeros(7).long(), reduction=reduction)
        return value + penalty * sum(p.square().sum() for p in model.parameters()) if penalty else value

    assert_covers(repeated(model, loss, 100), gradients(model, loss("none")))


@pytest.mark.parametrize("sizes", [[3, 2, 4, 3], [3, 3, 3, 3]])
def test_packed_graphs_whose_sizes_change(sizes):
    def forward(m, x, graph_of):
        return m.head(x.new_zeros(4, 5).index_add(0, graph_of, m.a(x).tanh()))

    model, x, steps = Net(forward, a=nn.Linear(3, 5), head=nn.Linear(5, 2)), 2 + normal(12, 3), []
    with curv.Monitor(model) as monitor:
        for each in (sizes, [1, 5, 2, 4]):
            graph_of = torch.arange(4).repeat_interleave(torch.tensor(each))
            losses = F.cross_entropy(model(x, graph_of), torch.zeros(4).long(), reduction="none")
            steps.append({name: rows.flatten(1) for name, rows in gradients(model, losses).items()})
            losses.mean().backward()
            monitor.step()
            model.zero_grad()
    assert monitor.noise_scale.value == pytest.approx(noise_scale(*steps), rel=1e-9)


def test_a_layout_is_checked_once_and_then_serves_other_lengths():
    model, passes = Net(lambda m, x: m.a(x.transpose(0, 1)).tanh().sum(0), a=nn.Linear(2, 3)), []
    batches = [1 + normal(4, length, 2) / 3 for length in (4, 2, 4, 7)]
    steps = [{"a": gradients(model, model(x).square().sum(1))["a.weight"].flatten(1)} for x in batches]
    with curv.Monitor(model) as monitor:
        for x in batches:
            with counted_passes() as counted:
                model(x).square().sum(1).mean().backward()
            passes.append(len(counted))
            monitor.step()
            model.zero_grad()
    assert monitor.per_parameter["a.weight"].value == pytest.approx(noise_scale(*steps), rel=1e-9)
    assert passes == [3, 1, 1, 1]


def contrastive(z):
    return F.cross_entropy(z @ z.flip(1).T, torch.arange(len(z)))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("loss", [contrastive, lambda z: z.square().mean().sqrt()])
def test_a_loss_that_couples_the_examples_is_skipped_with_its_reason(norm, loss):
    model = nn.Sequential(nn.Linear(5, 4), norm(4), nn.Linear(4, 3))
    with pytest.warns(UserWarning, match="loss.*needs two micro-batches"):
        monitor = repeated(model, lambda: loss(model(examples()[0])), 2)
    assert math.isnan(monitor.noise_scale.value) and monitor.skipped_steps == 2


def test_a_loss_that_turns_contrastive_in_the_middle_of_a_run():
    model, (x, y) = mlp(), examples()
    losses = iter([lambda z: F.cross_entropy(z, y), contrastive])
    with pytest.warns(UserWarning, match="contrastive"):
        assert repeated(model, lambda: next(losses)(model(x)), 2).skipped_steps == 1


def test_nodes_that_exchange_messages_are_no_examples():
    model, x = Net(lambda m, x, edges: m.b(edges @ m.a(x)), a=nn.Linear(3, 4), b=nn.Linear(4, 2)), normal(8, 3)
    with pytest.warns(UserWarning, match=r"interact after `a`"):
        assert repeated(model, lambda: model(x, normal(8, 8)).square().mean(), 1).skipped_steps == 1


def test_a_learned_weight_of_a_mean_is_left_out_and_the_rest_is_right():
    model, (x, y) = Net(lambda m, x: m.net(x), net=mlp(), log_weight=normal()), examples()
    losses = F.cross_entropy(model(x.double()), y, reduction="none")
    rows = {name: each.flatten(1) for name, each in gradients(model.net, losses).items()}
    with pytest.warns(UserWarning, match="leaves out `log_weight`") as caught:
        monitor = repeated(model, lambda: F.cross_entropy(model(x.double()), y) * model.log_weight.exp(), 2)
    assert monitor.noise_scale.value == pytest.approx(noise_scale(rows), rel=1e-9)
    assert len(caught) == 1 and "leaving out 1 of 7" in str(monitor.noise_scale) and 0 < monitor.covered_share < 1


@pytest.mark.parametrize("size", [15, 32])
def test_batch_norm_in_an_unchanged_loop_gives_the_variance_over_many_batches(size):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    model = nn.Sequential(*layers)
    twin, labels = copy.deepcopy(model), torch.randint(3, (200, size))
    images = torch.randn(200, size, 1, 5, 5) + labels[..., None, None, None] / 3
    rows = []
    for x, y in zip(images, labels, strict=True):
        found = torch.autograd.grad(F.cross_entropy(twin(x), y), list(twin.parameters()))
        rows.append(torch.cat([part.flatten() for part in found]))
    batches = zip(images, labels, strict=True)
    monitor = repeated(model, lambda: F.cross_entropy(model((batch := next(batches))[0]), batch[1]), 200)
    assert 1 / 1.3 < monitor.noise_scale.value / noise_scale(torch.stack(rows).double(), size=size) < 1.3
    assert torch.equal(model[1].running_var, twin[1].running_var)
    assert torch.equal(torch.cat([p.grad.flatten() for p in model.parameters()]), rows[-1])


def test_a_failure_of_the_monitor_costs_one_measurement_and_no_gradient(monkeypatch):
    model, (x, y) = mlp(), examples()
    expected = torch.autograd.grad(F.cross_entropy(model(x), y), model[0].weight)[0]
    monkeypatch.setattr("curv._monitor.pass_norms.PassNorms.receive", lambda *_: torch.empty(2**60))
    with pytest.warns(UserWarning, match="measuring it failed with RuntimeError"):
        assert repeated(model, lambda: F.cross_entropy(model(x), y), 1).skipped_steps == 1
    assert torch.equal(model[0].weight.grad, expected)


def test_interleaved_monitors_leave_the_compiler_on():
    runs, first, second = [], curv.Monitor(mlp(), eager=True), curv.Monitor(mlp(), eager=True)
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for monitor in (first, second, first, second):
            monitor.step()
    first.close(), second.close()
    double(torch.ones(2))
    assert runs


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_copy_or_pickle_of_a_monitored_model_holds_nothing_of_curv(tmp_path):
    model = mlp()
    with curv.Monitor(model):
        twin = copy.deepcopy(model)
        torch.save(model, tmp_path / "model.pt")
        assert hooks_in(model) and not hooks_in(twin)
    assert b"curv" not in (tmp_path / "model.pt").read_bytes()
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(twin)(examples()[0]), model(examples()[0]))


@pytest.mark.parametrize("length", [3, 7])
@pytest.mark.parametrize("flat", [False, True])
def test_an_input_that_is_made_time_first_before_the_graph_begins(length, flat):
    def forward(m, x):
        states = m.rnn(x.transpose(0, 1))[0]
        return m.head(states.flatten(0, 1) if flat else states)

    model, x = Net(forward, rnn=nn.GRU(2, 3), head=nn.Linear(3, 2)), normal(7, 1, 2) + normal(7, length, 2) / 3
    rows = gradients(model, (model(x) - 2).square().view(length, 7, 2).mean((0, 2)))
    monitor = repeated(model, lambda: (model(x) - 2).square().mean(), 2)
    assert monitor.per_parameter["head.weight"].value == pytest.approx(noise_scale(rows["head.weight"].flatten(1)))


@pytest.mark.parametrize("kept", [11, 12])
def test_tokens_that_are_picked_before_the_graph_begins_do_not_pass_for_examples(kept):
    model, mask = Net(lambda m, x, mask: m.a(x[mask]), a=nn.Linear(3, 2)), torch.arange(20).view(4, 5) < kept
    with pytest.warns(UserWarning, match="no sum of one term for each example"):
        assert repeated(model, lambda: model(normal(4, 5, 3), mask).square().mean(), 1).skipped_steps == 1


SCALAR_STEPS = {
    "clipped": lambda r: r.square().mean().clamp(max=100).nan_to_num(),
    "flooded": lambda r: (r.square().mean() - 99).abs() + 99,
    "squared norm": lambda r: r.norm() ** 2 / len(r),
    "class weights": lambda r: (r.square().mean(0) * torch.full((2,), 3.0)).sum(),
    "as many losses as examples": lambda r: torch.stack([r.square().mean() for _ in range(3)]).sum(),
}


@pytest.mark.parametrize("name", SCALAR_STEPS)
def test_what_is_done_to_the_loss_after_its_mean(name):
    model, x = nn.Linear(3, 2).double(), 1 + normal(3, 3) / 9
    rows = {key: each.flatten(1) for key, each in gradients(model, model(x).square().mean(1)).items()}
    assert repeated(model, lambda: SCALAR_STEPS[name](model(x)), 2).noise_scale.value == pytest.approx(
        noise_scale(rows)
    )


def test_a_sequence_of_no_positions():
    model = Net(lambda m, x: m.a(x[:, 0]) + m.b(x[:, 1:]).sum(1), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    x = 1 + normal(6, 1, 8) / 3
    with pytest.warns(UserWarning, match="covers 100.0%"):
        monitor = repeated(model, lambda: model(x).square().mean(), 2)
    each = {name: rows.flatten(1) for name, rows in gradients(model, model(x).square().mean(1)).items()}
    assert not monitor.skipped_steps and monitor.noise_scale.value == pytest.approx(noise_scale(each))


def test_a_shared_table_is_still_recognised_when_the_graph_changes():
    model, lengths = LANGUAGE_MODELS["t5"]().eval(), iter([3, 3, 3, 1, 3])

    def loss():
        return model(input_ids=torch.randint(3, 8, (4, 5)), labels=torch.randint(3, 8, (4, next(lengths)))).loss

    assert not repeated(model, loss, 5).skipped_steps


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda _: nn.PReLU()], ids=["batch norm", "no rule"])
@pytest.mark.parametrize("steps", [{0, 1, 2, 3}, {0, 2}, {1, 3}, {2, 3}], ids=str)
def test_a_penalty_that_the_model_computes_is_no_noise_in_any_step(norm, steps):
    """Its table has as many rows as the batch."""

    def forward(m, x, penalised):
        return m.net(x), m.table(torch.arange(6)).square().mean() if penalised else 0

    def variances(steps):
        def loss():
            output, penalty = model(x, next(count) in steps)
            return (output - 3).square().mean() + penalty

        count = iter(range(4))
        return [sum(pair[1] for pair in step["moments"]) for step in repeated(model, loss, 4).state_dict()["window"]]

    model = Net(forward, net=nn.Sequential(nn.Linear(3, 4), norm(4), nn.Linear(4, 2)), table=nn.Embedding(6, 2))
    x = normal(6, 3)
    assert variances(steps) == pytest.approx(variances(()))


class PlainAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv, self.head = nn.Embedding(64, 16), nn.Linear(16, 48), nn.Linear(16, 64)

    def forward(self, ids):
        query, key, value = self.qkv(hidden := self.words(ids)).chunk(3, -1)
        return self.head(hidden + (query @ key.mT / 4).softmax(-1) @ value).mT


@pytest.mark.parametrize("shape", [(8, 16), (24, 64)])
def test_float16_backprops_that_are_subnormal_are_no_interaction(shape):
    model, ids = PlainAttention(), torch.randint(8, shape)
    rows = gradients(model, F.cross_entropy(model(ids), ids, reduction="none").mean(1))

    @torch.autocast("cpu", torch.float16)
    def loss():
        return F.cross_entropy(model(ids).float(), ids)

    expected = noise_scale({name: each.flatten(1).double() for name, each in rows.items()})
    assert repeated(model, loss, 2).noise_scale.value == pytest.approx(expected, rel=0.01)


def time_first(m, x):
    return m.head(m.encoder(m.a(x)).transpose(0, 1))


@pytest.mark.parametrize("length", [3, 6])
def test_a_time_first_transformer_is_right_or_says_what_to_change(length):
    parts = {"a": nn.Linear(2, 4), "encoder": nn.TransformerEncoderLayer(4, 2, 4, 0), "head": nn.Linear(4, 2)}
    model, x = Net(time_first, **parts), 1 + normal(length, 6, 2) / 3
    rows = gradients(model, (model(x) - 3).square().mean((1, 2)))["head.weight"]
    with pytest.warns(UserWarning, match="batch_first=True") if length != 6 else nullcontext():
        found = repeated(model, lambda: (model(x) - 3).square().mean(), 2).per_parameter
    assert found == {} if length != 6 else found["head.weight"].value == pytest.approx(noise_scale(rows.flatten(1)))


def test_parameters_outside_backwards_inputs_are_left_out():
    model, (x, y) = mlp(), examples()
    rows = gradients(model, F.cross_entropy(model(x), y, reduction="none"))["0.weight"]
    with pytest.warns(UserWarning, match="`inputs` of backward"), curv.Monitor(model) as monitor:
        F.cross_entropy(model(x), y).backward(inputs=[model[0].weight])
        monitor.step()
    assert monitor.noise_scale.value == pytest.approx(noise_scale(rows.flatten(1).double()), rel=1e-4)


def test_gradients_that_a_post_accumulate_hook_clears():
    model, (x, y) = mlp(), examples()
    rows = gradients(model, F.cross_entropy(model(x), y, reduction="none"))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    assert_covers(repeated(model, lambda: F.cross_entropy(model(x), y), 3), rows)
