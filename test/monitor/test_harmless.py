"""Training under a Monitor is the same as without it, bit for bit. What the Monitor reports is right or absent."""

import math
import random
import signal
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from loop import Net
from monitored import counted_passes, examples, gradients, hooks_in, mlp, noise_scale
from stock_models import STOCK, train_stock
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import curv
from curv._capture.taps import Call
from curv._monitor.script_monitor import ScriptMonitor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Full backward hook")


class Overwriting(torch.autograd.Function):
    """Like a fused kernel, it builds no graph, and returns its saved tensor overwritten."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(gradient.detach())


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(ctx.x).backward(gradient)
        return None, ctx.x.grad


def hooked(register):
    def middle(m, h):
        register(h := m.block(h), lambda *_: m.events.append(random.random()))
        return h

    return middle


def with_parameter_hook(m, h):
    if not m.block[0].weight._backward_hooks:
        m.block[0].weight.register_hook(lambda _: m.events.append("parameter"))
    return m.block(h)


def with_module_hook(m, h):
    if not m.block._backward_hooks:
        m.block.register_full_backward_hook(lambda *_: m.events.append("module"))
    return m.block(h)


def retaining(m, h):
    h.retain_grad()
    m.retained.append(h)
    return m.block(h)


def with_saved_hooks(m, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: m.events.append("pack") or x.detach(), unpacker(m)):
        return m.block(h)[:, torch.arange(4)]


def unpacker(m):
    return lambda x: m.events.append("unpack") or x


def checkpointed(**options):
    return lambda m, h: checkpoint(lambda h: m.events.append("run") or m.block(h), h, **options)


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
# The middle of a model, with the reason that the Monitor must give for not rerunning it.
NOT_RERUN = {
    "tensor hook": (hooked(lambda h, hook: h.register_hook(hook)), "gradient hook"),
    "node hook": (hooked(lambda h, hook: h.grad_fn.register_hook(hook)), "gradient hook"),
    "node prehook": (hooked(lambda h, hook: h.grad_fn.register_prehook(hook)), "gradient hook"),
    "parameter hook": (with_parameter_hook, "gradient hook"),
    "module hook": (with_module_hook, "backward hook"),
    "retained gradient": (retaining, "retained gradient"),
    "saved hooks": (with_saved_hooks, "saved tensors"),
    "checkpoint": (checkpointed(use_reentrant=False), "checkpoint"),
    "reentrant": (checkpointed(use_reentrant=True), "checkpoint"),
    "selective": (checkpointed(use_reentrant=False, context_fn=SELECTIVE), "checkpoint"),
    "overwriting": (lambda m, h: Overwriting.apply(m.block(h)), "Overwriting"),
    "overwriting a view": (lambda m, h: InPlace.apply(m.block(h).clone().view(-1, 4), m.events), "InPlace"),
    "nested backward": (lambda m, h: Nested.apply(m.block, h), "Nested"),
}


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, events):
        ctx.events = events
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        ctx.events.append("backward")
        return 2 * gradient, None


def with_forward_mode(m, h):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(m.block(forward_ad.make_dual(h, torch.ones_like(h)))))


def attending(backend):
    @sdpa_kernel(backend)
    def middle(m, h):
        tokens = m.block(h).view(-1, 1, 2, 2)
        output = F.scaled_dot_product_attention(tokens, tokens, tokens)
        m.events.append(output.grad_fn.name())
        return output.flatten(1)

    return middle


# These are rerun, and their values are right.
RERUN = {
    "vmap": lambda m, h: torch.func.vmap(m.block)(h),
    "jacobian": lambda m, h: torch.func.vmap(torch.func.jacrev(m.block))(h).sum(1),
    "forward mode": with_forward_mode,
    "math kernel": attending(SDPBackend.MATH),
    "fused kernel": attending(SDPBackend.FLASH_ATTENTION),
    "hardsigmoid": lambda m, h: F.hardsigmoid(m.block(h)),
}


def model_around(middle):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(5, 4), "block": nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "b": nn.Linear(4, 3)}
    model = Net(lambda m, x: m.b(middle(m, m.a(x))), **parts)
    model.events, model.retained = [], []
    return model


@contextmanager
def in_script(model):
    options = {"optimizer": None, "scaler": None, "share": 0.5, "first_step": 0, "is_whole": True}
    outputs = {"combine_ranks": False, "write": lambda *_: None, "note": lambda _: None}
    monitor = ScriptMonitor(model, dict(model.named_parameters()), **options, **outputs)
    yield monitor
    monitor.close()


WATCHERS = nullcontext, partial(curv.Monitor, sharpness_every=2), in_script


def assert_unchanged(build, loss=lambda model, x, y: F.cross_entropy(model(x), y), between=lambda model: None):
    """`build` gives a model, or a model and its optimizer. What `between` returns after each step is compared too."""
    results = []
    for watcher in WATCHERS:
        torch.manual_seed(0)
        random.seed(0)
        model, optimizer = (
            made if isinstance(made := build(), tuple) else (made, torch.optim.SGD(made.parameters(), 0.1))
        )
        seen = []
        with warnings.catch_warnings(), watcher(model) as monitor:
            warnings.filterwarnings("ignore", "curv.Monitor")
            warnings.filterwarnings("error", "curv.Monitor.*(failed with|stops measuring)")
            for step in range(3):
                optimizer.zero_grad()
                x, y = examples(seed=step)
                loss(model, x.to(next(model.parameters()).dtype), y).backward()
                optimizer.step()
                if monitor is not model:
                    monitor.step()
                seen.append(between(model))
        tensors = [*model.state_dict().values(), *(h.grad for h in getattr(model, "retained", ())), torch.rand(1)]
        results.append(([each.tolist() for each in tensors], getattr(model, "events", None), seen, random.random()))
    assert results[1] == results[0] and results[2] == results[0]


@pytest.mark.parametrize("name", [*NOT_RERUN, *RERUN])
def test_training_is_unchanged(name):
    assert_unchanged(lambda: model_around(RERUN.get(name) or NOT_RERUN[name][0]))


def measured(model, parts, steps=1, call=None, **options):
    x, y = examples(16)
    with curv.Monitor(model, **options) as monitor:
        for _ in range(steps):
            model.zero_grad()
            for inputs, targets in zip(x.double().chunk(parts), y.chunk(parts), strict=True):
                F.cross_entropy((model if call is None else call)(inputs), targets).backward()
            monitor.step()
    return monitor


@pytest.mark.parametrize("name", NOT_RERUN)
def test_what_is_not_rerun_goes_by_micro_batches_or_is_skipped_with_its_reason(name):
    middle, reason = NOT_RERUN[name]
    expected = noise_scale(gradients(model_around(middle), examples(16), size=4), size=4)
    with pytest.warns(UserWarning, match=f"whole micro-batches.*{reason}"):
        monitor = measured(model_around(middle), 4, steps=2)
    assert (monitor.noise_scale.value, monitor.covered_share) == (pytest.approx(expected, rel=1e-9), 1)
    with pytest.warns(UserWarning, match=f"skips .*{reason}") as caught:
        monitor = measured(model_around(middle), 1, sharpness_every=1)
    assert math.isnan(monitor.noise_scale.value) and math.isnan(monitor.sharpness)
    assert sum("curv.Monitor" in str(each.message) for each in caught) == 2


@pytest.mark.filterwarnings("error:curv.Monitor")
@pytest.mark.parametrize("name", RERUN)
def test_transforms_and_chosen_kernels_are_measured(name):
    rows = gradients(model_around(RERUN[name]), examples(16))
    found = measured(model_around(RERUN[name]), 1).per_parameter
    assert list(found) == list(rows) and found["a.weight"].value == pytest.approx(noise_scale(rows["a.weight"]))


def test_a_parameter_that_a_nested_pass_also_uses_is_left_out():
    with pytest.warns(UserWarning, match="micro-batches|several backward passes"):
        monitor = measured(model_around(lambda m, h: m.block(Nested.apply(m.block, h))), 4)
    assert set(monitor.left_out) == {"block.0.weight", "block.0.bias"}


def test_a_hook_that_a_parameter_gets_after_the_check_is_noticed():
    model, (x, y) = mlp(), examples()
    with pytest.warns(UserWarning, match="gradient hook"), curv.Monitor(model) as monitor:
        for _ in range(2):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            monitor.step()
            model[0].weight.register_hook(lambda gradient: 3 * gradient)
    assert monitor.skipped_steps == 1


@pytest.mark.parametrize("hooked", [lambda view: view, lambda view: view.grad_fn], ids=["tensor", "node"])
def test_a_hook_in_a_part_of_the_graph_that_is_older_than_the_monitor(hooked):
    def build():
        model = model_around(lambda m, h: h.tanh() @ m.kept_view)
        model.kept_view = model.block[0].weight.t()
        hooked(model.kept_view).register_hook(lambda *_: model.events.append("hook"))
        return model

    assert_unchanged(build)


class Noisy(torch.Tensor):
    """As with stochastic rounding, each operation on it draws random numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        with torch.utils._mode_utils.no_dispatch():
            return operation(*args, **kwargs or {}) + 1e-3 * torch.rand(())


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides what a node saved")
def test_a_tensor_subclass_with_its_own_operations():
    factors = torch.Tensor._make_subclass(Noisy, torch.ones(4))
    assert_unchanged(lambda: model_around(lambda m, h: m.block(h * factors)))


def test_without_memory_to_spare_there_is_no_extra_pass():
    with (
        mock.patch("curv._budget.Budget.fits", return_value=False),
        pytest.warns(UserWarning, match="no memory to spare"),
        counted_passes() as passes,
    ):
        monitor = measured(mlp().double(), 2, sharpness_every=1)
    assert len(passes) == 2 and not monitor.skipped_steps and math.isnan(monitor.sharpness)


@pytest.mark.parametrize("transform", [torch.func.vmap, lambda model: torch.func.vmap(torch.func.jacrev(model))])
def test_the_whole_model_under_a_transform(transform):
    build = partial(model_around, lambda m, h: m.block(h))
    assert_unchanged(build, lambda model, x, y: transform(model)(x).square().mean())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_model_can_be_scripted_and_traced_between_steps():
    x = examples()[0]
    assert_unchanged(
        mlp, between=lambda model: [torch.jit.script(model)(x).tolist(), torch.jit.trace(model, x)(x).tolist()]
    )


def test_the_model_can_be_exported_between_steps():
    x = examples()[0]
    assert_unchanged(mlp, between=lambda model: str(torch.export.export(model, (x,), strict=False).graph))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_transformer_keeps_its_fused_inference_kernel(frozen):
    def build():
        encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).requires_grad_(not frozen).train(not frozen)
        return Net(lambda m, x: m.b(m.encoder(x[:, :, None].repeat(1, 1, 4))[:, 0]), encoder=encoder, b=nn.Linear(4, 3))

    @torch.no_grad()
    def evaluate(model):
        model.eval()(examples()[0].double())
        model.encoder.train(not frozen)
        return fused.call_count, fused.reset_mock()

    with mock.patch("torch._transformer_encoder_layer_fwd", wraps=torch._transformer_encoder_layer_fwd) as fused:
        assert_unchanged(build, between=evaluate)
        assert evaluate(build())[0] == 1


def test_sparse_gradients():
    def build():
        model = nn.EmbeddingBag(9, 3, sparse=True)
        return model, torch.optim.SparseAdam(model.parameters())

    assert_unchanged(build, lambda model, x, y: F.cross_entropy(model(torch.randint(9, (8, 4))), y))


def test_no_generator_is_ever_set_so_other_threads_keep_their_draws():
    with (
        mock.patch("random.setstate") as a,
        mock.patch("numpy.random.set_state") as b,
        mock.patch("torch.set_rng_state") as c,
    ):
        assert measured(model_around(RERUN["vmap"]), 1, sharpness_every=1).sharpness > 0
    assert not (a.called or b.called or c.called)


@pytest.mark.parametrize(
    "place", ["planner.Planner.plan", "sharpness.SharpnessListener._measure", "noise_tracker.NoiseTracker._observe"]
)
def test_a_signal_handlers_exception_reaches_the_loop(place):
    def handler(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGINT, handler)
    try:
        with (
            mock.patch(f"curv._monitor.{place}", lambda *_: signal.raise_signal(signal.SIGINT)),
            pytest.raises(TimeoutError),
        ):
            measured(model := mlp().double(), 1, sharpness_every=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not hooks_in(model)


def counting_backend(runs):
    def backend(graph, inputs):
        runs.append("compile")
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: runs.append("run") or compiled(*args)

    return backend


@pytest.mark.parametrize("form", ["wrapper", "in place", "part", "inner"])
def test_a_compiled_model_stays_compiled_and_goes_by_micro_batches(form):
    torch.compiler.reset()
    model, runs = model_around(lambda m, h: m.block(h)), []
    expected = noise_scale(gradients(model, examples(16), size=4), size=4)
    model.block = Net(lambda m, h: m.inner(h), inner=model.block)
    options = {"backend": counting_backend(runs), "fullgraph": True}
    if form in ("in place", "part"):
        (model.block if form == "part" else model).compile(**options)
    compiled = torch.compile(model, **options) if form in ("wrapper", "inner") else model
    with pytest.warns(UserWarning, match="eager=True"):
        monitor = measured(model if form == "inner" else compiled, 4, 2, compiled, sharpness_every=1)
    assert runs == ["compile", *["run"] * 8] and math.isnan(monitor.sharpness)
    assert monitor.noise_scale.value == pytest.approx(expected, rel=1e-9)


def test_a_compiled_training_step_has_the_same_graphs():
    found = []
    for watcher in WATCHERS:
        torch.compiler.reset()
        model, runs = mlp(), []
        step = torch.compile(lambda m, x, y: F.cross_entropy(m(x), y).backward(), backend=counting_backend(runs))
        with warnings.catch_warnings(record=True) as caught, watcher(model) as monitor:
            warnings.simplefilter("always")
            for _ in range(3):
                step(model, *examples())
                if monitor is not model:
                    monitor.step()
        found.append((runs.count("run"), model[0].weight.grad.tolist()))
        assert not any("failed with" in str(each.message) for each in caught)
    assert found[1] == found[0] == found[2]


def test_a_compiled_function_in_the_model_is_not_compiled_again_where_that_is_an_error():
    torch.compiler.reset()
    activation = torch.compile(lambda h: h.sin() * h, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_unchanged(lambda: model_around(lambda m, h: activation(m.block(h))))


def test_step_may_be_called_from_compiled_code():
    def step():
        F.cross_entropy(model(x), y).backward()
        torch.compile(lambda x: (monitor.step(), 2 * x), backend="eager")(x)

    model, (x, y) = mlp(), examples()
    expected = noise_scale(gradients(model, (x, y)))
    with curv.Monitor(model) as monitor:
        step()
    assert monitor.noise_scale.value == pytest.approx(expected, rel=1e-4)


def test_cond():
    def middle(m, h):
        return torch.cond(h.abs().sum() > 0, lambda h: m.block(h), lambda h: 2 * m.block(h), (h,))

    assert_unchanged(lambda: model_around(middle))


def test_opacus():
    opacus = pytest.importorskip("opacus")

    def build():
        model = opacus.GradSampleModule(nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
        options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 8}
        return model, opacus.optimizers.DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), **options)

    assert_unchanged(build)


def test_reformer():
    sizes = {"hidden_size": 8, "attention_head_size": 4, "num_attention_heads": 2, "feed_forward_size": 8}
    options = {"attn_layers": ["local"], "local_attn_chunk_length": 4, "axial_pos_embds": False, "is_decoder": True}
    config = transformers.ReformerConfig(vocab_size=9, max_position_embeddings=8, **sizes, **options)

    def loss(model, x, y):
        return model(input_ids=(ids := torch.randint(9, (4, 8))), labels=ids).loss

    with mock.patch("torch.seed", lambda: 0):  # it draws its dropout's seeds from the system
        assert_unchanged(lambda: transformers.ReformerModelWithLMHead(config), loss)


@pytest.mark.filterwarnings("error:curv.Monitor")
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", STOCK)
def test_stock_models_are_measured_by_default(name, autocast):
    monitor = train_stock(STOCK[name](), name, autocast)
    assert (monitor.skipped_steps, monitor.covered_share) == (0, 1) and monitor.sharpness > 0


@pytest.mark.filterwarnings("ignore:curv.Monitor")
@pytest.mark.parametrize("is_wrong", [False, True])
def test_float16_rounding_of_tiny_gradients_is_told_from_a_wrong_rule(is_wrong, monkeypatch):
    model, (x, y) = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)), examples()
    model[1].weight.data *= 2e-5  # the first layer's gradients are then a few times float16's least number
    if is_wrong:
        terms = Call.terms
        monkeypatch.setattr(Call, "terms", lambda call, x, b: terms(call, x, 2 * b if b.shape[-1] == 7 else b))
    with curv.Monitor(model) as monitor:
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        monitor.step()
    assert 0 < model[0].weight.grad.abs().max() < torch.finfo(torch.float16).tiny
    assert sorted(monitor.left_out) == ["0.bias", "0.weight"] * is_wrong
