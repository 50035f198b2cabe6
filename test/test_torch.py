"""torch's private parts stay in one package, and its patches leave no trace."""

import ast
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch import nn

import curv
from curv import _torch

ROOT = Path(__file__).parents[1]


def test_only_one_package_touches_private_attributes_that_are_not_curvs_own():
    files = [path for package in ("curv", "autograd_lib") for path in (ROOT / package).rglob("*.py")]
    others = [path for path in files if path.parent.name != "_torch"]
    nodes = [(path, node) for path in others for node in ast.walk(ast.parse(path.read_bytes()))]
    own = {path.stem for path in files} | {"_fields", "_field_defaults", "_replace", "_asdict"}  # of a named tuple
    own |= {"_current_frames", "_getframe", "_exit", "_bootstrap", "_run_module_as_main"}  # the standard library's
    own.add("_args_from_interpreter_flags")
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            is_own = not isinstance(node, ast.Attribute) or getattr(node.value, "id", "") == "self"
            own.add(getattr(node, "attr", getattr(node, "id", "")) if is_own else "")
    private = {
        (path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_"
    }
    assert {(name, attr) for name, attr in private if attr not in own and not attr.endswith("__")} == set()


def test_recurrent_layers_run_without_cudnn_which_stays_on_for_the_rest(monkeypatch):
    model, seen, gru = nn.GRU(2, 2, batch_first=True).eval(), [], torch._VF.gru
    monkeypatch.setattr(torch._VF, "gru", lambda *args: seen.append(torch.backends.cudnn.enabled) or gru(*args))
    curv.per_example_grads(model, torch.randn(3, 4, 2), training_step=lambda x: model(x)[0].square().mean())
    assert set(seen) == {False} and torch.backends.cudnn.enabled


@pytest.mark.parametrize("way", ["block", "open block", "one tensor"])
def test_a_saved_tensor_is_read_unless_that_would_run_a_hook(way):
    x, factor, unpacked = torch.ones((), requires_grad=True), torch.tensor(3.0), []
    hooks = torch.Tensor.detach, lambda value: unpacked.append(value) or value
    with _torch.noting_saved_hooks, ExitStack() as block:
        if way != "one tensor":
            block.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
        hooked = x * factor
        if way == "one tensor":
            hooked.grad_fn._raw_saved_other.register_hooks(*hooks)
        if way == "block":
            block.close()
        assert _torch.has_saved_hooks(hooked.grad_fn) and _torch.saved_without_hooks(hooked.grad_fn, "other") is None
        block.close()
        later = hooked * factor
        assert not _torch.has_saved_hooks(later.grad_fn) and _torch.saved_without_hooks(later.grad_fn, "other") == 3
    assert not unpacked


def test_tf32_is_switched_off_and_on_again():
    def is_on():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    with _torch.without_tf32:
        assert not is_on()
    assert is_on() and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_torchs_own_switches_work_without_tf32_and_are_put_back(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with _torch.without_tf32:
            with torch.backends.cudnn.flags(enabled=False):
                pass
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        assert torch.get_float32_matmul_precision() == precision and torch.backends.cudnn.allow_tf32
        assert torch.backends.cuda.matmul.allow_tf32 == (precision != "highest")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has only the old flags")
def test_new_flags_that_the_user_has_set_are_put_back():
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    with _torch.patches.replaced(zip(owners, ["fp32_precision"] * 3, ("tf32", "ieee", "tf32"), strict=True)):
        with _torch.without_tf32:
            assert "tf32" not in [owner.fp32_precision for owner in owners]
        assert [owner.fp32_precision for owner in owners] == ["tf32", "ieee", "tf32"]
