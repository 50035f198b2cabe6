"""The model as real training code holds it, and that it is left as found."""

import copy
import gc
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import oracle
import pytest
import ranks
import torch
import torch.nn.functional as F
from loop import Net, assert_close, assert_matches, gradients, normal, sq_norms, squared_error
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import curv

LOSS = nn.CrossEntropyLoss()


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(inplace=True), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), (torch.randn(6, 2, 4, 4), torch.arange(6) % 3)


def test_channels_last():
    model, (x, y) = cnn()
    expected = oracle.per_example_grads(model, (x, y), LOSS)
    model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    assert_close(curv.per_example_grads(model, (x, y), LOSS, check=False), expected, 1e-5)


@pytest.mark.parametrize("mode", ["autocast", "weights"])
def test_bfloat16(mode):
    model, (x, y) = cnn()
    expected = oracle.per_example_grads(model, (x, y), LOSS)
    if mode == "weights":
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", enabled=mode == "autocast"):
        with torch.no_grad():
            model(x)  # fills autocast's cache with casts that have no gradient
        grads, report = curv.per_example_grads(model, (x, y), LOSS), curv.analyze(model, (x, y), LOSS)
    assert_close(grads, expected, 4 * torch.finfo(torch.bfloat16).eps)
    assert {value.dtype for value in grads.values()} == {torch.float32}
    assert report.total.route == "fast"
    assert "half precision" in report.total.reasons["rho"]
    assert "H_l2" not in report.total.reasons


def test_an_input_overwritten_after_autocast_copied_it():
    def forward(m, x):
        hidden = x.float() * 1
        hidden += m.a(hidden)
        return hidden

    model, x = Net(forward, a=nn.Linear(4, 4)).float(), torch.randn(5, 4)
    with torch.autocast("cpu"):
        assert assert_matches(model, x, rtol=1e-2, check=False) == {"a.weight", "a.bias"}


def test_reentrant_checkpoint():
    def model_with(run):
        torch.manual_seed(0)
        return Net(lambda m, x: run(m.b, m.a(x).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))

    batch = normal(4, 3), normal(4, 3)
    expected = oracle.per_example_grads(model_with(lambda layer, x: layer(x)), batch, squared_error)
    model = model_with(lambda layer, x: checkpoint(layer, x, use_reentrant=True))
    assert_close(curv.per_example_grads(model, batch, squared_error), expected)
    assert "Checkpoint" in type(model(batch[0]).grad_fn).__name__


def test_partly_frozen_layers_and_params():
    model, batch = cnn()
    model[0].weight.requires_grad_(False)
    expected = oracle.per_example_grads(model, batch, LOSS)
    assert_close(curv.per_example_grads(model, batch, LOSS), expected, 1e-5)
    assert list(curv.per_example_grads(model, batch, LOSS, params=["4", "*.bias"])) == [
        *("0.bias", "1.bias", "4.weight", "4.bias")
    ]


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_model_that_has_already_run(in_place):
    model, batch = cnn()
    expected = oracle.per_example_grads(model, batch, LOSS)
    if in_place:
        model.compile(backend="aot_eager")
    else:
        model = torch.compile(model, backend="aot_eager")
        expected = {f"_orig_mod.{name}": value for name, value in expected.items()}
    model(batch[0]).sum().backward()
    assert_close(curv.per_example_grads(model, batch, LOSS), expected, 1e-5)
    assert curv.analyze(model, batch, LOSS, params="0.weight").total.route == "fast"


def on_ranks(rank, world_size):
    model, (x, y) = cnn()
    model, x = model.double(), x.double()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    grads = curv.per_example_grads(wrapped, (x, y), LOSS)
    LOSS(wrapped(x), y).backward()  # hangs or fails if the reducer was disturbed
    y[1] = -100
    shard = slice(4) if rank == 0 else slice(4, None)
    results = {"grads": grads, "mean": {name: p.grad for name, p in wrapped.named_parameters()}}
    for label, options in {"exact": {}, "kron": {"method": "kron"}, "sampled": {"samples": 2}}.items():
        reports = (
            curv.analyze(model, (x, y), LOSS, distributed=False, **options),
            curv.analyze(wrapped, (x[shard], y[shard]), LOSS, **options),
            curv.analyze(model, [(x, y)] * rank, LOSS, **options),
        )
        results[label] = [[dict(block) for block in (*report.values(), report.total)] for report in reports]
    results["error"] = ranks.caught(lambda: curv.analyze(model, (x / rank, y), LOSS))
    calls = curv.analyze, curv.critical_batch
    results["mismatch"] = [ranks.caught(partial(call, model, (x, y), LOSS, params=f"{rank}")) for call in calls]
    return results


@pytest.fixture(scope="module")
def rank_results():
    return ranks.run(on_ranks)


def test_ddp_wrapped_model(rank_results):
    for results in rank_results:
        assert_close({name: grads.mean(0) for name, grads in results["grads"].items()}, results["mean"])


@pytest.mark.parametrize("label", ["exact", "kron", "sampled"])
def test_uneven_and_empty_shards_give_the_single_process_report(rank_results, label):
    for results in rank_results:
        single, *sharded = results[label]
        for blocks in sharded:
            assert blocks == [pytest.approx(block, rel=1e-7, nan_ok=True) for block in single]


def test_an_error_on_one_rank_reaches_the_other(rank_results):
    assert "infinite" in str(rank_results[0]["error"])
    assert "Rank 0 failed" in str(rank_results[1]["error"])


def test_ranks_that_choose_different_parameters_are_refused(rank_results):
    assert all("the same `params`" in str(error) for results in rank_results for error in results["mismatch"])


def test_a_parameter_without_elements_is_passed_over():
    model = Net(lambda m, x: m.a(x), a=nn.Linear(3, 2), marker=torch.empty(0))
    assert list(curv.analyze(model, (normal(4, 3), normal(4, 2)), squared_error)) == ["a.weight", "a.bias"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2).double()

    def forward(self, x, gain):
        return self.layer(x * gain)


class Whole(Named):
    def forward(self, features):
        return super().forward(features["x"], features["gain"])


def test_forms_of_input():
    model, whole, x, gain, y = Named(), Whole(), normal(4, 3), normal(4, 1), torch.arange(4) % 2
    whole.layer = model.layer
    expected, named = oracle.per_example_grads(model, ((x, gain), y), LOSS), {"gain": gain, "x": x}
    for batch in (((x, gain), y), [[x, gain], y], (named, y), named | {"labels": y}):
        assert_close(curv.per_example_grads(model, batch, LOSS), expected)
    assert_close(curv.per_example_grads(whole, (named, y), LOSS), expected)


@dataclass
class Output:
    logits: torch.Tensor
    hidden: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda *parts: parts, lambda output: output),
        (lambda logits, hidden: {"z": logits, "h": hidden}, lambda output: (output["z"], output["h"])),
        (Output, lambda output: (output.logits, output.hidden)),
    ],
)
def test_a_loss_on_several_outputs_of_which_one_feeds_the_other(wrap, unwrap):
    def loss(output, y):
        logits, hidden = unwrap(output)
        return F.cross_entropy(logits, y, reduction="none") + hidden.square().sum(1)

    model = Net(lambda m, x: wrap(m.b(hidden := m.a(x)), hidden), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    x, y = normal(5, 3), torch.arange(5) % 2
    assert_close(curv.per_example_grads(model, (x, y), loss), gradients(model, loss(model(x), y)))
    joined = Net(lambda m, x: torch.cat([m.b(hidden := m.a(x)), hidden], 1), a=model.a, b=model.b)
    hessian = oracle.gauss_newton(joined, (x, y), lambda z, y: loss(wrap(z[:, :2], z[:, 2:]), y))
    assert curv.analyze(model, (x, y), loss).total["H_fro"] == pytest.approx(float(hessian.norm()), rel=1e-10)


def test_data_loader_with_a_short_last_batch_and_a_memory_limit_that_splits():
    model = nn.Sequential(nn.Linear(3, 400), nn.Tanh(), nn.Linear(400, 2)).double()
    x, y = normal(41, 50, 3), normal(41, 50, 2)
    options = {"params": "0.bias", "samples": 1}
    expected = dict(curv.analyze(model, (x, y), nn.MSELoss(), **options).total)
    sizes = []
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    loader = DataLoader(TensorDataset(x, y), 20)
    assert dict(curv.analyze(model, loader, nn.MSELoss(), **options).total) == pytest.approx(expected, rel=1e-8)
    sizes.clear()
    report = curv.analyze(model, (x, y), nn.MSELoss(), memory_limit=5e6, **options)
    assert dict(report.total) == pytest.approx(expected, rel=1e-8)
    assert max(sizes) < 15


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_called_where_gradients_are_off(context):
    model, (x, y) = cnn()
    with context():
        found = curv.per_example_sq_norms(model, (x + 0, y + 0), LOSS)
    assert_close(found, sq_norms(oracle.per_example_grads(model, (x, y), LOSS)), 1e-5)


def snapshot(model):
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training, set(vars(m))) for m in model.modules()]
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    return hooks, [id(buffer) for buffer in model.buffers()], [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("call", [curv.per_example_grads, curv.per_example_sq_norms, curv.analyze])
def test_the_model_is_left_as_found_also_after_an_error(call):
    norm = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
    model = nn.Sequential(nn.ReLU(inplace=True), norm, nn.Dropout(), nn.Flatten(), nn.Linear(8, 3))
    x, y = torch.randn(5, 2, 4), torch.arange(5) % 3
    LOSS(model(x.clone()), y).backward()
    before = snapshot(model), x.tolist()
    call(model, (x, y), LOSS)
    with pytest.raises(curv.CurvError):
        call(model, (x / 0, y), LOSS)
    assert (snapshot(model), x.tolist()) == before


def test_nothing_outlives_a_call_even_without_the_garbage_collector():
    model, batch = cnn()

    def tensors_after(calls):
        for _ in range(calls):
            curv.per_example_sq_norms(model, batch, LOSS, check=calls < 10)
        curv.analyze(model, batch, LOSS)
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    tensors_after(1)
    gc.collect()
    gc.disable()
    try:
        assert tensors_after(3) == tensors_after(1000)
    finally:
        gc.enable()


def test_gram_and_variance():
    model, batch = cnn()
    rows = oracle.gradient_matrix(model, batch, LOSS)
    torch.testing.assert_close(curv.per_example_gram(model.double(), oracle.double(batch), LOSS), rows @ rows.T)
    variances = curv.gradient_variance(model, oracle.double(batch), LOSS)
    torch.testing.assert_close(torch.cat([v.flatten() for v in variances.values()]), rows.var(0, correction=0))


class Cached(nn.Module):
    """Keeps a table in a buffer and its length in a plain attribute, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length, self.layer = 0, nn.Embedding(3, 2, max_norm=0.1)
        self.register_buffer("table", torch.zeros(0))

    def forward(self, ids):
        if ids.shape[1] > self.length:
            self.length, self.table = ids.shape[1], torch.arange(ids.shape[1])[:, None]
        return (self.layer(ids) * self.table).sum(1)


def test_caches_and_renormalised_weights_are_rolled_back_together():
    model, batch = Cached(), (torch.randint(3, (6, 4)), torch.arange(6) % 2)
    weight = model.layer.weight.tolist()
    assert_close(curv.per_example_grads(model, batch, LOSS), oracle.per_example_grads(model, batch, LOSS), 1e-5)
    assert (model.length, len(model.table), model.layer.weight.tolist()) == (0, 0, weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript():
    model, batch = cnn()
    expected = oracle.per_example_grads(model, batch, LOSS)
    for scripted in (torch.jit.script(model), torch.jit.trace(model, batch[0])):
        assert_close(curv.per_example_grads(scripted, batch, LOSS), expected, 1e-5)


def test_a_model_that_differentiates_by_its_input():
    def forces(m, x):
        return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]

    assert assert_matches(Net(forces, a=nn.Linear(2, 3), b=nn.Linear(3, 1)), normal(5, 2).requires_grad_())


def test_sparse_input():
    assert assert_matches(nn.Linear(4, 2).double(), normal(5, 4).relu().to_sparse())


def test_a_loss_that_picks_the_logits_by_index():
    model = Net(lambda m, x: namedtuple("Result", "logits")(m.a(x)), a=nn.Linear(3, 1))
    batch = normal(4, 3), normal(4)
    expected = gradients(model, (model(batch[0]).logits[:, 0] - batch[1]) ** 2)
    assert_close(curv.per_example_grads(model, batch, lambda o, y: ((o[0].squeeze() - y) ** 2).mean()), expected)
    assert_close(curv.per_example_grads(model, batch, lambda o, y: ((o.squeeze() - y) ** 2).mean()), expected)


def test_a_policy_that_returns_a_distribution():
    model = Net(lambda m, x: torch.distributions.Categorical(logits=m.a(x)), a=nn.Linear(3, 4))
    x, y = normal(5, 3), torch.arange(5) % 4
    found = curv.per_example_grads(model, (x, y), lambda policy, y: -policy.log_prob(y).mean())
    assert_close(found, gradients(model, -model(x).log_prob(y)))


@pytest.mark.parametrize("method", ["auto", "kron"])
def test_the_order_of_short_and_long_batches_changes_no_method(method):
    model = nn.Linear(2, 4).double()
    batches = [(normal(2, length, 2), normal(2, length, 4)) for length in (1, 30)]
    first, second = (curv.analyze(model, data, nn.MSELoss(), method=method) for data in (batches, batches[::-1]))
    assert first["weight"].method == second["weight"].method == {"auto": "exact-sampled"}.get(method, method)
    assert first["weight"]["H_l2"] == pytest.approx(second["weight"]["H_l2"], rel=1e-9 if method == "kron" else 0.5)


def test_a_model_that_returns_its_loss_and_a_cast_copy_of_its_logits():
    class Accelerated(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": LOSS(logits, labels), "logits": logits.double()}

    model, x, y = Accelerated(3, 4), torch.randn(5, 3), torch.arange(5) % 4
    expected = gradients(model, F.cross_entropy(model(x, y)["logits"], y, reduction="none"))
    assert_close(curv.per_example_grads(model, {"x": x, "labels": y}), expected, 1e-5)
