"""What `curv.Monitor` adds to a training step: `python benchmarks/monitor.py [WORKLOAD ...] [--rounds N]`."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from paired import paired
from workloads import OTHER_WORKLOADS, WORKLOADS

import curv
from curv import _torch

# A timing spans this many steps, so that the median does not hide the work that only some steps do.
STEPS = {"mlp": 10, "narrow": 10, "recurrent": 10}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "mlp": {"default": {}},
    "lm": {"default": {}, "norm layers": {"params": "*norm*"}},
    "lm_adam": {"default": {}, "optimizer=": {"optimizer": True}},
    "narrow": {"default": {}},
    "batch_norm": {"default": {}},
    "attention": {"default": {}},
    "recurrent": {"default": {}},
    "denoiser": {"default": {}, "optimizer=": {"optimizer": True}},
}


def training(workload: str, options: dict[str, Any] | None, cleanup: ExitStack) -> Callable[[], None]:
    model, (inputs, targets), loss = (WORKLOADS | OTHER_WORKLOADS)[workload.removesuffix("_adam")]()
    optimizer = (torch.optim.Adam if "optimizer=" in VARIANTS[workload] else torch.optim.SGD)(model.parameters(), 1e-3)
    loss(model(inputs), targets).backward()
    optimizer.step()  # Adam has no divisor before its first
    optimizer.zero_grad()
    monitor = None
    if options is not None:
        options = options | {"optimizer": optimizer} if "optimizer" in options else options
        logdir = cleanup.enter_context(tempfile.TemporaryDirectory())
        monitor = cleanup.enter_context(curv.Monitor(model, logdir=logdir, **options))

    def steps() -> None:
        for _ in range(STEPS.get(workload, 1)):
            loss(model(inputs), targets).backward()
            if monitor:
                monitor.step()
            optimizer.step()
            optimizer.zero_grad()
        assert monitor is None or (monitor.covered_share == 1 and not monitor.skipped_steps)

    return steps


def apart(workload: str, options: dict[str, Any] | None, cleanup: ExitStack) -> Callable[[], None]:
    """A Monitor looks at every backward pass in the process, so it would otherwise slow the plain steps too."""
    own_listeners = mock.patch.object(_torch.backward_calls, "_backward_listeners", [])
    cleanup.callback(own_listeners.stop)
    with own_listeners:
        steps = training(workload, options, cleanup)
    cleanup.callback(own_listeners.start)  # for closing the Monitor
    return own_listeners(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"Time over that of a plain step, on {torch.get_num_threads()} threads: median (quartiles; time)")
    for workload in args.workloads:
        with ExitStack() as cleanup:
            variants = {"plain": None, **VARIANTS[workload]}
            contenders = {name: apart(workload, options, cleanup) for name, options in variants.items()}
            for name, timing in paired(contenders, args.rounds).items():
                print(f"{workload:14}{name:12}{timing} for {STEPS.get(workload, 1)} steps", flush=True)


if __name__ == "__main__":
    main()
