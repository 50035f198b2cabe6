"""Giving one thread's random operators a generator of their own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

_SPARE_KEY_NAME = "TESTING_ONLY_GenericMode"  # the one dispatch key that torch gives no meaning
_SPARE_KEY: Any = torch._C._parse_dispatch_key(_SPARE_KEY_NAME)


def redirect_draws(enabled: bool) -> None:
    """Switch `register_redirection` on or off for this thread."""
    torch._C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, enabled)


@cache
def register_redirection(
    generator: Callable[[], torch.Generator], on_device: Callable[[], None]
) -> list[torch.library.Library]:
    """Have random operators on the CPU default to `generator()`, and those on other devices call `on_device()`.

    Unlike a dispatch mode, it slows no other operator. The kernels stay registered, since removing one is unsafe
    while other threads run."""

    def kernel(operator: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(torch.DispatchKey.CPU):
            if len(args) > position:
                args = *args[:position], args[position] or generator(), *args[position + 1 :]
            else:
                kwargs["generator"] = kwargs.get("generator") or generator()
        else:
            on_device()
        return operator.redispatch(keys.remove(_SPARE_KEY), *args, **kwargs)

    def dropout_kernel(operator: Any, position: int, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not keys.has(torch.DispatchKey.CPU) and (args[position] if len(args) > position else kwargs.get(name)):
            on_device()
        return operator.redispatch(keys.remove(_SPARE_KEY), *args, **kwargs)

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    # Higher-order operators ignore that fallback. They are behind `torch.cond`, and a custom Function under `vmap`.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_SPARE_KEY)  # for those defined later
    for higher_order in list(torch._ops._higher_order_ops.values()):
        higher_order.fallthrough(_SPARE_KEY)
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments] if schema.name.startswith("aten::") else []
        rates = [
            name for name in names if name in ("dropout", "dropout_p") or (name == "p" and "dropout" in schema.name)
        ]
        if "device" in names or not ("generator" in names or rates):  # a factory such as `rand` calls one of the others
            continue
        operator = getattr(
            getattr(torch.ops.aten, schema.name.removeprefix("aten::")), schema.overload_name or "default"
        )
        if "generator" in names:
            aten.impl(operator, partial(kernel, operator, names.index("generator")), _SPARE_KEY_NAME, with_keyset=True)
        elif not operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            # Fused dropout, attention and RNNs take no generator. The composite ones call these.
            fused = partial(dropout_kernel, operator, names.index(rates[0]), rates[0])
            aten.impl(operator, fused, _SPARE_KEY_NAME, with_keyset=True)
    return [everything, aten]
