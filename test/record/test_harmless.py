"""Training under the recorder is bit-identical to training without it, whatever the loop is made of."""

import copy
import inspect
import io
import pickle
import random
import signal
import traceback
import warnings
import weakref
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from followed import followed, following, printed
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from monitored import examples, mlp
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from curv._logs.history import read_history
from curv._record.readers.layers import LayerReader


class Counted(torch.autograd.Function):
    """Its backward has a side effect, draws random numbers and overwrites what it saved."""

    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        ctx.save_for_backward(torch.ones_like(x))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append("backward")
        return gradient * ctx.saved_tensors[0].data.mul_(1 + torch.rand(()) / 10), None


class Operations(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(str(operation))
        return operation(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


def noting(seen, value):
    seen.append(tuple(value.shape))
    return value


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
BLOCKS = {
    "plain": lambda block, x, seen: block(x),
    "custom function": lambda block, x, seen: Counted.apply(block(x), seen),
    "reentrant checkpoint": lambda block, x, seen: checkpoint(block, x, use_reentrant=True),
    "selective checkpoint": lambda block, x, seen: checkpoint(block, x, use_reentrant=False, context_fn=SELECTIVE),
    "torch.func": lambda block, x, seen: block(x) + torch.func.vmap(torch.func.jacrev(block[0]))(x).sum(1),
    "gradient penalty": lambda block, x, seen: (
        (y := block(x)) + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square()
    ),
}
CONTEXTS = {
    "autocast": lambda seen: torch.autocast("cpu", torch.bfloat16),
    "dispatch mode": Operations,
    "function mode": Functions,
    "default device": lambda seen: torch.device("cpu"),
    "saved tensor hooks": lambda seen: torch.autograd.graph.saved_tensors_hooks(lambda x: x, partial(noting, seen)),
}
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1),
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "Adam with a tensor rate": partial(torch.optim.Adam, lr=torch.tensor(0.01)),
    "by hand": lambda parameters: None,
}
EXTRAS = ["tensor hook", "sparse", "scaler", "accumulate", "clip", "swap", "copy", "inference mode", "anomaly"]


def train(block_kind, contexts, optimizer_kind, extras):
    """Everything that the script could observe."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    seen = []
    is_sparse = "sparse" in extras and optimizer_kind in ("SGD", "by hand") and "clip" not in extras
    bag, block = nn.EmbeddingBag(20, 6, sparse=is_sparse), nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    head = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))
    model = nn.ModuleList([bag, block, head])
    optimizer = OPTIMIZERS[optimizer_kind](model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in extras and optimizer is not None)
    if "tensor hook" in extras:
        block[0].weight.register_hook(lambda gradient: noting(seen, gradient) * random.random())
    if block_kind == "torch.func":  # it refuses these
        contexts = set(contexts) - {"saved tensor hooks", "dispatch mode"}
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly("anomaly" in extras, check_nan=False))
        for name in sorted(contexts):
            stack.enter_context(CONTEXTS[name](seen))
        for _ in range(15):
            for _ in range(1 + ("accumulate" in extras)):
                hidden = BLOCKS[block_kind](block, bag(torch.randint(20, (8, 3))), seen)
                scaler.scale(2 * F.cross_entropy(head(hidden.float()), torch.randint(3, (8,)))).backward()
            if "clip" in extras:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            with torch.inference_mode(
                "inference mode" in extras and optimizer_kind == "SGD" and "scaler" not in extras
            ):
                if optimizer:
                    scaler.step(optimizer), scaler.update()
                for value in () if optimizer else model.parameters():
                    value.data.sub_(0.1 * value.grad)
            model.zero_grad()
            del hidden
            if "swap" in extras and "autocast" not in contexts and "tensor hook" not in extras:
                torch.utils.swap_tensors(head[2].weight, nn.Parameter(head[2].weight.detach().clone()))
            if "copy" in extras:
                seen.append(len(pickle.dumps(copy.deepcopy(head).__dict__.keys().__repr__())))
    weights = [value.tolist() for value in model.state_dict().values()]
    return seen, repr(weights), random.random(), np.random.rand(), torch.rand(()).item(), torch.is_grad_enabled()


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(BLOCKS)),
    st.sets(st.sampled_from(sorted(CONTEXTS)), max_size=2),
    st.sampled_from(sorted(OPTIMIZERS)),
    st.sets(st.sampled_from(EXTRAS)),
)
def test_any_loop_trains_as_without_curv(tmp_path_factory, block, contexts, optimizer, extras):
    is_refused_by_torch = block == "selective checkpoint" and "saved tensor hooks" in contexts
    assume(torch.__version__ < "2.16" or not is_refused_by_torch)
    folder, outcomes = tmp_path_factory.mktemp("run"), []
    for context in (ExitStack(), following(folder)):
        with warnings.catch_warnings(record=True) as caught, context:
            warnings.simplefilter("always")
            outcomes.append((train(block, contexts, optimizer, extras), [str(each.message) for each in caught]))
    assert outcomes[0] == outcomes[1]
    assert len(read_history(folder)["train/loss"].steps) == 15 and "Note" not in printed(folder)


def sgd(model, steps=5, each_step=lambda: None):
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.1), examples()
    for _ in range(steps):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step()


def test_the_compiler_gets_the_same_graphs(tmp_path):
    def graphs():
        torch.compiler.reset()
        model, (x, y), found = mlp(), examples(), []
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)

        @torch.compile(backend=lambda graph, inputs: found.append(len(graph.graph.nodes)) or graph)
        def step():
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e5)
            nn.utils.clip_grad_value_(model.parameters(), 1e5)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            model.zero_grad()
            model.eval().train()

        step(), step(), step()
        torch.compiler.reset()
        return found, [value.tolist() for value in model.parameters()]

    plain = graphs()
    with following(tmp_path):
        assert graphs() == plain
    assert read_history(tmp_path)["train/loss"].values.max() < 5


def test_the_calls_that_are_noted_fail_warn_and_pickle_as_without_curv(tmp_path):
    def outcomes():
        optimizer, found = torch.optim.SGD((model := mlp()).parameters(), 0.1), []
        (model(examples()[0]).sum() * torch.inf).backward()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scheduler.step()
            nn.utils.clip_grad_norm_((each for each in ()), 1)
        for fail in (
            lambda: nn.utils.clip_grad_norm_(model.parameters(), "one"),
            lambda: nn.utils.clip_grad_value_(model.parameters()),
            lambda: optimizer.zero_grad(1, 2),
            lambda: torch.optim.lr_scheduler.StepLR(model, 1),
            lambda: list(torch.utils.data.DataLoader([1, 2, None])),
        ):
            with pytest.raises((TypeError, ValueError)) as error:
                fail()
            found.append((str(error.value), [frame.name for frame in traceback.extract_tb(error.tb)]))
        pickled = pickle.dumps([nn.utils.clip_grad_value_, nn.utils.clip_grads_with_norm_, scheduler.state_dict()])
        return found, pickled, [(str(each.message), each.filename, each.lineno) for each in caught]

    plain = outcomes()
    with following(tmp_path):
        assert outcomes() == plain and plain[2]


def test_the_profiler_sees_the_same_operations(tmp_path):
    def operations():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sgd(mlp(), 2)
        return sorted(event.name for event in profile.events() if event.name.startswith("aten::"))

    plain = operations()
    with following(tmp_path):
        assert operations() == plain


def test_tracing_and_saving_between_steps(tmp_path):
    model, (x, y) = mlp(), examples()

    def export():
        if hasattr(torch.jit, "script"):
            torch.jit.script(model).eval()
        torch.save(model, io.BytesIO())
        twin = copy.deepcopy(model)
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: F.cross_entropy(twin(x), y).backward())(x)

    assert len(followed(tmp_path, lambda: sgd(model, 3, export))["train/loss"].steps) == 3


def test_no_activation_or_gradient_is_kept(tmp_path):
    model, (x, y) = mlp(), examples()
    with following(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for _ in range(2):
                loss = F.cross_entropy(output := model(x), y)
                loss.backward(retain_graph=True)
                kept = [weakref.ref(loss), weakref.ref(output)]
                del loss, output
                assert not any(reference() is not None for reference in kept)
            gradient = weakref.ref(model[0].weight.grad)
            optimizer.step()
            optimizer.zero_grad()
            assert gradient() is None


def test_memory_that_the_script_has_freed_is_not_read(tmp_path):
    """Reading it would kill the process."""
    model = mlp()
    with following(tmp_path):
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.1), examples()
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            for value in model.parameters():
                value.grad.untyped_storage().resize_(0)
        for value in model.parameters():
            value.untyped_storage().resize_(0)
    assert len(read_history(tmp_path)["train/loss"].steps) == 3 and "Note" not in printed(tmp_path)


def test_a_dry_run_on_the_meta_device_is_left_out(tmp_path):
    def train():
        with torch.device("meta"):
            optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters(), 0.1)
            for _ in range(3):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
        sgd(mlp())

    assert len(followed(tmp_path, train)["train/loss"].steps) == 5 and "Note" not in printed(tmp_path)


def test_a_script_can_read_the_names_of_arguments(tmp_path):
    def names():
        kinds = torch.optim.lr_scheduler.ReduceLROnPlateau, torch.optim.lr_scheduler.LRScheduler
        specs = map(inspect.getfullargspec, [*kinds, nn.Module.zero_grad, torch.amp.GradScaler.unscale_])
        return [spec.args for spec in specs], [kind.__init__.__code__.co_varnames for kind in kinds]

    plain = names()
    with following(tmp_path):
        assert names() == plain


def test_a_loaders_iterator_may_keep_its_state_otherwise(tmp_path):
    with following(tmp_path):
        counted, bare = (iter(torch.utils.data.DataLoader(range(3), None)) for _ in range(2))
        counted._num_yielded = torch.tensor(1)
        del bare._dataset
        assert list(counted) == list(bare) == [0, 1, 2]
    assert following.notes == []


def test_a_dropouts_rate_is_not_computed(tmp_path):
    class Varying(nn.Dropout):
        p = property(lambda self: torch.rand(()).item() / 2, lambda self, value: None)

    draws = []
    for context in ExitStack(), following(tmp_path):
        with context:
            torch.manual_seed(0)
            sgd(nn.Sequential(mlp(), Varying()))
        draws.append(torch.rand(()))
    assert draws[0] == draws[1]


@pytest.mark.parametrize("is_own", [True, False])
def test_passes_that_lead_to_no_step_are_not_read_for_ever(tmp_path, monkeypatch, is_own):
    """They are the model's own, as for a Fisher matrix, or train another model while its optimizer waits."""
    read, model, (x, y) = [], mlp(), examples()
    monkeypatch.setattr("curv._record.run._MOST_IDLE_PASSES", 4)
    monkeypatch.setattr(LayerReader, "before_backward", lambda self, step, _: read.append(self), raising=False)
    with following(tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            for _ in range(20 if step == 1 and is_own else 1):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
            is_own or step or sgd(mlp(), 20)
    history = read_history(tmp_path)
    assert read.count(read[0]) <= 7 and len(history["train/loss"].steps) == 3
    assert history["train/grad_norm"].steps.tolist() == ([0, 2] if is_own else [0, 1, 2])


def test_a_signal_handlers_exception_reaches_the_script(tmp_path, monkeypatch):
    def handler(number, frame):
        raise TimeoutError

    monkeypatch.setattr(LayerReader, "after_backward", lambda self, step: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            followed(tmp_path, lambda: sgd(mlp()))
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "place",
    [
        "curv._record.trained.find_model",
        "curv._record.readers.layers.norms",
        "curv._record.log_file.encode",
        "curv._record.run.RecordedRun.before_backward",
    ],
)
def test_no_failure_stops_or_changes_the_training(tmp_path, monkeypatch, place):
    def exhausted(*args, **options):
        raise torch.OutOfMemoryError("out of memory")

    sgd(plain := mlp())
    monkeypatch.setattr(place, exhausted)
    with following(tmp_path):
        sgd(model := mlp())
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert "out of memory" in printed(tmp_path) and ("No fault" not in printed(tmp_path) or "norms" in place)
