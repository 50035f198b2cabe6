"""What importing curv, or a part of it, may load."""

import subprocess
import sys

import pytest


def loaded_after(code, packages):
    """Those of `packages` that a new interpreter has imported once it has run `code`."""
    check = f"{code}; import sys; print(*sorted({packages!r} & sys.modules.keys()))"
    return subprocess.check_output([sys.executable, "-c", check], text=True).split()


def test_the_public_names_load_no_logger_plotting_library_or_framework():
    heavy = {"wandb", "tensorboard", "plotly", "matplotlib", "scipy", "transformers", "lightning"}
    assert loaded_after("from curv import *; import autograd_lib", heavy | {"torch"}) == ["torch"]


@pytest.mark.parametrize(
    "modules", ["curv", "curv._page, curv._logs.run_log, curv._logs.event_copy, curv._report.report"]
)
def test_the_package_and_the_readers_of_logs_do_not_load_torch(modules):
    assert loaded_after(f"import {modules}", {"torch"}) == []
