"""The interface of Yaroslav Bulatov's autograd_lib, reimplemented on top of curv."""

import sys

from autograd_lib._backward import backprop_hess, backward_hessian, backward_jacobian
from autograd_lib._capture import add_hooks, clear_backprops, clear_hess_backprops, mark_expensive, remove_hooks
from autograd_lib._compute import compute_grad1, compute_hess, compute_stats, compute_stats_factored
from autograd_lib._hooks import disable_hooks, enable_hooks, is_supported, module_hook, register, reset

__all__ = [
    "add_hooks",
    "backprop_hess",
    "backward_hessian",
    "backward_jacobian",
    "clear_backprops",
    "clear_hess_backprops",
    "compute_grad1",
    "compute_hess",
    "compute_stats",
    "compute_stats_factored",
    "disable_hooks",
    "enable_hooks",
    "is_supported",
    "mark_expensive",
    "module_hook",
    "register",
    "remove_hooks",
    "reset",
]

# Scripts also say `from autograd_lib import autograd_lib`.
autograd_lib = sys.modules[f"{__name__}.autograd_lib"] = sys.modules[__name__]
