"""add_hooks, and the calls that set attributes on layers and parameters."""

import copy
import gc
import io
import weakref

import oracle
import pytest
import torch
from problems import (
    GOLDEN_CASES,
    PUBLISHED_RTOL,
    MeanOverPositions,
    frozen_problem,
    golden,
    half_squared_error,
    mlp,
    normal,
    published,
    with_loss,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import autograd_lib as lib
import curv

CROSS_ENTROPY = nn.CrossEntropyLoss()


def capture(model, batch, loss=CROSS_ENTROPY):
    lib.add_hooks(model)
    lib.clear_backprops(model)
    lib.clear_hess_backprops(model)
    output = model(batch[0])
    loss(output, batch[1]).mean().backward(retain_graph=True)
    lib.backprop_hess(output, "CrossEntropy" if isinstance(loss, nn.CrossEntropyLoss) else "LeastSquares")
    return output


def small():
    return with_loss(mlp([3, 4, 3], nn.Tanh), normal(6, 3), "cross_entropy")


def test_both_imports_give_the_same_functions():
    from autograd_lib import autograd_lib

    assert all(getattr(autograd_lib, name) is getattr(lib, name) for name in lib.__all__)


@pytest.mark.parametrize("factored", [False, True])
def test_published_values(factored):
    model, batch, values = published()
    capture(model, batch, curv.least_squares)
    lib.compute_grad1(model)
    if factored:
        lib.compute_stats_factored(model)
        assert set(model[0].weight.stats) == set(values)
    else:
        lib.compute_hess(model)
        lib.compute_stats(model)
    stats = model[0].weight.stats
    assert {name: stats[name] for name in values} == pytest.approx(values, rel=PUBLISHED_RTOL)
    assert stats.rho == stats["rho"]


@pytest.mark.parametrize("method", ["exact", "kron"])
@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_statistics_match_the_golden_values(name, method):
    frozen = golden(name)
    model, batch, loss = frozen_problem(frozen["case"])
    capture(model, batch, loss)
    (lib.compute_stats if method == "exact" else lib.compute_stats_factored)(model)
    for key, parameter in model.named_parameters():
        assert len(parameter.stats) >= 26
        expected = {statistic: frozen[method][key][statistic] for statistic in parameter.stats}
        assert dict(parameter.stats) == pytest.approx(expected, rel=1e-7, abs=1e-13)


def tied():
    model = nn.Sequential(nn.Embedding(4, 3), MeanOverPositions(), nn.Linear(3, 4, bias=False))
    model[2].weight = model[0].weight
    return model, torch.randint(4, (5, 2))


def twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer), normal(5, 3)


def flat(layer, *shape):
    inputs = normal(5, *shape)
    width = layer.double()(inputs)[0].numel()
    return nn.Sequential(layer, nn.SiLU(inplace=True), nn.Flatten(), nn.Linear(width, 3)), inputs


MODELS = {
    "linear": lambda: flat(nn.Linear(3, 4), 3),
    "sequence": lambda: flat(nn.Linear(3, 2), 4, 3),
    "conv1d": lambda: flat(nn.Conv1d(2, 4, 2, groups=2, padding=1, padding_mode="reflect"), 2, 4),
    "conv2d": lambda: flat(nn.Conv2d(2, 2, 2, stride=2), 2, 4, 4),
    "conv3d": lambda: flat(nn.Conv3d(1, 2, 2), 1, 3, 2, 3),
    "transposed": lambda: flat(nn.ConvTranspose2d(2, 1, 2), 2, 2, 2),
    "layer_norm": lambda: flat(nn.LayerNorm(3), 2, 3),
    "rms_norm": lambda: flat(nn.RMSNorm(3), 2, 3),
    "group_norm": lambda: flat(nn.GroupNorm(2, 4), 4, 3),
    "instance_norm": lambda: flat(nn.InstanceNorm1d(2, affine=True), 2, 3),
    "batch_norm": lambda: flat(nn.BatchNorm1d(2).eval(), 2, 3),
    "tied": tied,
    "twice": twice,
}


@pytest.mark.parametrize("loss", ["cross_entropy", "per_example"])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_hessians_and_statistics(kind, loss):
    model, inputs = MODELS[kind]()
    problem = with_loss(model.double(), inputs, loss)
    gradients, hessians = oracle.per_example_grads(*problem), oracle.curvature_blocks(*problem)
    statistics = oracle.analyze(*problem)
    capture(*problem)
    lib.compute_grad1(model)
    lib.compute_hess(model)
    lib.compute_stats(model)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad1, gradients[name])
        torch.testing.assert_close(parameter.grad, gradients[name].mean(0))
        torch.testing.assert_close(parameter.hess, hessians[name])
        for key in ("rho", "batch_openai", "newton_fro"):
            assert parameter.stats[key] == pytest.approx(statistics[name][key])


@pytest.mark.parametrize("kind", ["linear", "sequence", "conv1d", "conv2d", "layer_norm", "twice"])
def test_kronecker_factors_expand(kind):
    model, inputs = MODELS[kind]()
    problem = with_loss(model.double(), inputs, "cross_entropy")
    expected = oracle.curvature_blocks(*problem, "kron")
    capture(*problem)
    lib.compute_hess(model, method="kron", attr_name="factored")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.factored.expand(), expected[name])
        assert not hasattr(parameter, "hess")


@pytest.mark.parametrize("method", ["exact", "kron"])
@pytest.mark.parametrize("n", [2, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_preconditioner_is_the_pseudo_inverse(method, n, dtype):
    model, batch, loss = with_loss(mlp([3, 4, 3], nn.Tanh).to(dtype), normal(n, 3).to(dtype), "cross_entropy")
    hessians = oracle.curvature_blocks(model, batch, loss, method)
    capture(model, batch)
    (lib.compute_stats if method == "exact" else lib.compute_stats_factored)(model)
    for name, parameter in model.named_parameters():
        pinv = torch.linalg.pinv(hessians[name], rtol=1e-6, hermitian=True)
        g = parameter.grad.flatten()
        expected = (pinv @ g.double()).to(dtype)
        tolerance = {"rtol": 0, "atol": 1e4 * torch.finfo(dtype).eps * expected.norm().item()}
        torch.testing.assert_close(parameter.pre @ g, expected, **tolerance)
        torch.testing.assert_close(parameter.pre @ g[:, None], expected[:, None], **tolerance)
        torch.testing.assert_close(g[None] @ parameter.pre, expected[None], **tolerance)


def test_captured_outputs_are_unchanged_by_an_inplace_activation():
    model, inputs = MODELS["sequence"]()
    model, batch, _ = with_loss(model.double(), inputs, "cross_entropy")
    output = model[0](inputs)
    (backprops,) = torch.autograd.grad(CROSS_ENTROPY(model[1:](output.clone()), batch[1]), output)
    lib.add_hooks(model)
    capture(model, batch)  # adds the hooks again
    assert torch.equal(model[0].activations, inputs)
    assert torch.equal(model[0].output, output)
    torch.testing.assert_close(model[0].backprops_list, [backprops])


@pytest.mark.parametrize("loss_type", ["mean", "sum"])
@pytest.mark.parametrize("changed", ["inputs", "activations", "backprops_list", "grad1"])
def test_results_survive_what_a_script_changes_in_place(changed, loss_type):
    model, batch, _ = small()
    layer, direction = model[0], normal(12)
    capture(model, batch)

    def compute():
        lib.compute_grad1(model, loss_type)
        lib.compute_stats(model)
        return [[p.grad1.clone(), p.stats["grad_fro"], p.stats["H_l2"]] for p in layer.parameters()]

    expected, newton = compute(), layer.weight.pre @ direction
    compute()
    undecomposed = layer.weight.pre
    tensors = {"inputs": batch[0], "activations": layer.activations, "grad1": layer.bias.grad1}
    tensors.get(changed, layer.backprops_list[0]).mul_(3)
    torch.testing.assert_close([compute(), undecomposed @ direction], [expected, newton])


def test_a_model_can_be_saved_after_a_newton_step():
    model, batch, _ = small()
    capture(model, batch)
    lib.compute_stats(model)
    newton, file = model[0].weight.pre @ model[0].weight.grad.flatten(), io.BytesIO()
    lib.remove_hooks(model)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded[0].weight.pre @ model[0].weight.grad.flatten(), newton)


@pytest.mark.parametrize("call", [lib.backprop_hess, lib.backward_hessian])
def test_a_wrapped_or_outdated_output_is_refused(call):
    model, batch, _ = small()
    output = capture(model, batch)
    for wrapped in (output, output), {"logits": output}, model:
        with pytest.raises(curv.CurvError, match="output tensor"):
            call(wrapped, "CrossEntropy")
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(curv.CurvError, match=r"before `optimizer\.step"):
        call(output, "CrossEntropy")


def test_summed_loss():
    model, batch, loss = small()
    expected = oracle.analyze(model, batch, loss)["0.weight"]
    gradients = oracle.per_example_grads(model, batch, loss)
    capture(model, batch, nn.CrossEntropyLoss(reduction="sum"))
    lib.compute_grad1(model, loss_type="sum")
    lib.compute_stats(model)
    torch.testing.assert_close(model[0].weight.grad1, gradients["0.weight"])
    assert model[0].weight.stats["sigma_l2"] == pytest.approx(expected["sigma_l2"])


def test_training_loop_with_curvature_first_and_evaluation_between():
    model, _, loss = small()
    plain = copy.deepcopy(model)
    lib.add_hooks(model)
    for n in (4, 7):
        batch = normal(n, 3), torch.randint(3, (n,))
        output = model(batch[0])
        lib.backprop_hess(output, hess_type="CrossEntropy")
        loss(output, batch[1]).backward()
        with torch.no_grad():
            model(normal(2, 3))
        lib.compute_grad1(model)
        lib.compute_hess(model)
        torch.testing.assert_close(model[0].bias.grad1, oracle.gradient_matrix(plain, batch, loss, ["0.bias"]))
        torch.testing.assert_close(model[0].bias.hess, oracle.gauss_newton(plain, batch, loss, ["0.bias"]))
        lib.clear_backprops(model)
        lib.clear_hess_backprops(model)


def test_expensive_and_frozen_layers_are_skipped():
    model, batch, _ = with_loss(mlp([3, 4, 4, 3]), normal(6, 3), "cross_entropy")
    model[0].requires_grad_(False)
    lib.mark_expensive(model[2])
    capture(model, batch)
    lib.compute_grad1(model)
    lib.compute_hess(model)
    assert model[2].expensive
    for name in ("grad1", "hess"):
        assert [hasattr(model[i].weight, name) for i in (0, 2, 4)] == [False, False, True]


def test_disabled_and_removed_hooks_capture_nothing():
    model, batch, loss = small()
    lib.add_hooks(model)
    lib.disable_hooks()
    loss(model(batch[0]), batch[1]).backward()
    assert not hasattr(model[0], "activations")
    lib.enable_hooks()
    value = loss(model(batch[0]), batch[1])
    lib.disable_hooks()
    value.backward(retain_graph=True)
    assert not getattr(model[0], "backprops_list", [])
    lib.enable_hooks()
    value.backward()
    assert len(model[0].backprops_list) == 1
    lib.remove_hooks(model)
    loss(model(normal(6, 3)), batch[1]).backward()
    assert torch.equal(model[0].activations, batch[0])
    assert len(model[0].backprops_list) == 1
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_hooked_model_can_be_freed():
    model, batch, _ = small()
    capture(model, batch)
    lib.compute_stats(model)
    references = weakref.ref(model), weakref.ref(model[0])
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_hooked_model_can_be_copied_and_analyzed():
    model, batch, loss = small()
    expected = oracle.analyze(model, batch, loss)["0.weight"]["rho"]
    capture(model, batch)
    twin = copy.deepcopy(model)
    loss(twin(normal(6, 3)), batch[1]).backward()
    lib.compute_stats(model)
    assert model[0].weight.stats["rho"] == pytest.approx(expected)
    assert curv.analyze(model, batch, loss)["0.weight"]["rho"] == pytest.approx(expected)


def test_calls_out_of_order_name_the_missing_one():
    model, batch, loss = small()
    lib.clear_backprops(model)
    lib.clear_hess_backprops(model)
    with pytest.raises(curv.CurvError, match="add_hooks"):
        lib.compute_grad1(model)
    with pytest.raises(curv.CurvError, match="add_hooks"):
        lib.backprop_hess(model(batch[0]), "CrossEntropy")
    lib.add_hooks(model)
    with pytest.raises(curv.CurvError, match="forward pass"):
        lib.compute_grad1(model)
    output = model(batch[0])
    with pytest.raises(curv.CurvError, match=r"loss\.backward"):
        lib.compute_grad1(model)
    loss(output, batch[1]).backward(retain_graph=True)
    for call in (lib.compute_hess, lib.compute_stats, lib.compute_stats_factored):
        with pytest.raises(curv.CurvError, match="backprop_hess"):
            call(model)
    loss(output, batch[1]).backward()
    with pytest.raises(curv.CurvError, match="clear_backprops"):
        lib.compute_grad1(model)
    with pytest.raises(curv.CurvError, match="retain_graph=True"):
        lib.backprop_hess(output, "CrossEntropy")


def test_backprops_of_an_earlier_batch_are_not_paired_with_new_activations():
    model, batch, _ = small()
    capture(model, batch)
    model(normal(6, 3))
    with pytest.raises(curv.CurvError, match=r"loss\.backward"):
        lib.compute_grad1(model)
    with pytest.raises(curv.CurvError, match="backprop_hess"):
        lib.compute_hess(model)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, output: lib.compute_grad1(model, loss_type="average"),
        lambda model, output: lib.compute_hess(model, method="average"),
        lambda model, output: lib.backprop_hess(output, "average"),
    ],
)
def test_unknown_options_are_named(call):
    model, batch, _ = small()
    with pytest.raises(ValueError, match="average"):
        call(model, capture(model, batch))


class Odd(nn.Module):
    def __init__(self, run, inner=None):
        super().__init__()
        self.inner, self.run = inner or nn.Linear(3, 3), run

    def forward(self, x):
        return self.run(self.inner, x).mean(1)


WRONG = {
    "no rule": lambda: Odd(lambda layer, x: layer(x)[0], nn.GRU(3, 3, batch_first=True)),
    "reused weight": lambda: Odd(lambda layer, x: nn.functional.linear(layer(x).tanh(), layer.weight)),
    "never called": lambda: Odd(lambda layer, x: x @ layer.weight + layer.bias),
    "time first": lambda: Odd(lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1)),
    "flattened": lambda: Odd(lambda layer, x: layer(x.flatten(0, 1)).view_as(x)),
    "batch norm": lambda: Odd(lambda layer, x: layer(x), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(4))),
    "plain batch norm": lambda: Odd(
        lambda layer, x: layer(x), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(4, affine=False))
    ),
}


@pytest.mark.parametrize("call", [lib.compute_grad1, lib.compute_hess, lib.compute_stats])
@pytest.mark.parametrize("kind", WRONG)
def test_what_hooks_cannot_capture_is_refused_by_name(kind, call):
    model = nn.Sequential(WRONG[kind](), nn.Linear(3, 3)).double()
    capture(model, (normal(4, 4, 3), normal(4, 3)), half_squared_error)
    with pytest.raises(curv.CurvError, match=r"0\.inner"):
        call(model)


def test_marking_an_unsupported_layer_expensive_lets_the_others_be_computed():
    problem = with_loss(nn.Sequential(WRONG["no rule"](), nn.Linear(3, 3)).double(), normal(4, 4, 3), "mse")
    model, expected = problem[0], oracle.per_example_grads(*problem)
    lib.mark_expensive(model[0])
    capture(*problem)
    lib.compute_grad1(model)
    torch.testing.assert_close(model[1].weight.grad1, expected["1.weight"])


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.block, self.reentrant = nn.Linear(3, 3), mlp([3, 4, 3], nn.Tanh), reentrant

    def forward(self, x, *, gain=1.0):
        return gain * checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


def test_checkpointing_keyword_arguments_and_a_part_of_the_model():
    model, (x, y), loss = with_loss(Checkpointed(False).double(), normal(5, 3), "cross_entropy")
    expected = oracle.analyze(model, ({"x": x, "gain": 2.0}, y), loss)["block.0.weight"]
    lib.add_hooks(model)
    output = model(x, gain=2.0)
    loss(output, y).backward(retain_graph=True)
    lib.backprop_hess(output, "CrossEntropy")
    lib.compute_stats(model.block)
    assert model.block[0].weight.stats.batch_openai == pytest.approx(expected["batch_openai"])
    assert not hasattr(model.first.weight, "stats")


def test_a_reentrant_checkpoint_is_refused_by_name():
    model = Checkpointed(True).double()
    lib.add_hooks(model)
    model(normal(5, 3)).square().mean().backward()
    with pytest.raises(curv.CurvError, match=r"block\.0.*reentrant"):
        lib.compute_grad1(model)
    with pytest.raises(curv.CurvError, match="use_reentrant=False"):
        lib.backprop_hess(model(normal(5, 3)), "LeastSquares")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 3), nn.Linear(3, 2)

    def forward(self, x):
        return self.head((x + self.table(torch.arange(4))).tanh())


def test_position_embeddings_and_a_loss_at_each_position():
    problem = with_loss(Positions().double(), normal(4, 4, 3), "per_example")
    gradients, hessians = oracle.per_example_grads(*problem), oracle.curvature_blocks(*problem, names=["table.weight"])
    factored, model = oracle.kronecker(*problem, "head.weight", "expand"), problem[0]
    capture(*problem)
    lib.compute_grad1(model)
    lib.compute_hess(model)
    lib.compute_hess(model, "kron", "factored")
    torch.testing.assert_close(model.table.weight.grad1, gradients["table.weight"])
    torch.testing.assert_close(model.table.weight.hess, hessians["table.weight"])
    torch.testing.assert_close(model.head.weight.factored.expand(), factored)


def test_a_result_too_large_for_memory_is_refused():
    model = nn.Linear(2000, 1000)
    capture(nn.Sequential(model, nn.Linear(1000, 2)), (torch.randn(2, 2000), torch.arange(2)))
    with pytest.raises(curv.CurvError, match="mark_expensive"):
        lib.compute_hess(model)


def test_nan_is_refused():
    model, (inputs, labels), loss = small()
    lib.add_hooks(model)
    loss(model(inputs), labels).mul(torch.nan).backward()
    with pytest.raises(curv.CurvError, match="NaN"):
        lib.compute_grad1(model)


def test_a_penalty_in_the_loss_is_refused_and_may_have_a_pass_of_its_own():
    model, (x, y), _ = small()
    expected = curv.per_example_grads(model, (x, y), CROSS_ENTROPY)["0.weight"]
    lib.add_hooks(model)
    (CROSS_ENTROPY(model(x), y) + model[0].weight.square().sum()).backward()
    with pytest.raises(curv.CurvError, match=r"uses `0\.weight` directly"):
        lib.compute_grad1(model)
    lib.clear_backprops(model)
    CROSS_ENTROPY(model(x), y).backward()
    model[0].weight.square().sum().backward()
    lib.compute_grad1(model)
    torch.testing.assert_close(model[0].weight.grad1, expected)


@pytest.mark.parametrize(
    "loss",
    [lambda z: z.square().mean().sqrt(), lambda z: CROSS_ENTROPY(z @ z.T, torch.arange(len(z)))],
    ids=["root mean square", "contrastive"],
)
def test_a_loss_that_couples_the_examples_is_refused_and_trains_as_before(loss):
    model, (x, _), _ = small()
    output = model(x)
    expected = torch.autograd.grad(loss(output), [output, model[0].weight])
    lib.add_hooks(model)
    output = model(x)
    output.retain_grad()
    loss(output).backward()
    torch.testing.assert_close((output.grad, model[0].weight.grad), expected, rtol=0, atol=0)
    with pytest.raises(curv.CurvError, match="loss couples the examples"):
        lib.compute_grad1(model)


def test_a_squared_norm_does_not_couple_the_examples():
    model, (x, y), _ = small()
    expected = curv.per_example_grads(model, (x, y), lambda z, _: (z - 1).square().sum() / len(z))["0.weight"]
    lib.add_hooks(model)
    ((model(x) - 1).norm() ** 2 / len(x)).backward()
    lib.compute_grad1(model)
    torch.testing.assert_close(model[0].weight.grad1, expected)


def test_an_output_whose_rows_were_mixed_after_the_model_is_refused():
    model, batch, _ = small()
    output = capture(model, batch)
    lib.compute_hess(model)
    expected = model[0].weight.hess
    lib.backprop_hess(output.flip(0), "CrossEntropy")
    lib.compute_hess(model)
    torch.testing.assert_close(model[0].weight.hess, expected)
    with pytest.raises(curv.CurvError, match="depends on several examples"):
        lib.backprop_hess(output - output.mean(0), "CrossEntropy")


@pytest.mark.parametrize("mixes", [False, True])
def test_a_model_that_returns_only_its_loss_is_checked_too(mixes):
    class WithLoss(nn.Sequential):
        def forward(self, x, y):
            hidden = self[1](self[0](x))
            return CROSS_ENTROPY(self[2](hidden.cumsum(0) if mixes else hidden), y)

    plain, batch, _ = small()
    model, expected = WithLoss(*plain), curv.per_example_grads(plain, batch, CROSS_ENTROPY)["0.weight"]
    lib.add_hooks(model)
    model(*batch).backward()
    if mixes:
        with pytest.raises(curv.CurvError, match="interact"):
            lib.compute_grad1(model)
    else:
        lib.compute_grad1(model)
        torch.testing.assert_close(model[0].weight.grad1, expected)
