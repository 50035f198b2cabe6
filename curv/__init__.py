"""Curvature and gradient noise of PyTorch models. What `__all__` lists is public; the rest may change.

The names load on first use, so that `curv run` starts without importing torch before the script does.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from curv._api import *  # noqa: F403


def __getattr__(name: str) -> _typing.Any:
    if name in ("huggingface", "lightning"):
        return _importlib.import_module(f"curv.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = _importlib.import_module("curv._api")
        globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name in globals():
            return globals()[name]
    raise AttributeError(f"module 'curv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
