"""What a Monitor writes. Whatever fails here is a warning, because training must go on."""

import math
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from curv._errors import from_signal_handler
from curv._logs.entry import parameter_tag
from curv._logs.run_log import RunLog
from curv._monitor.sharpness import Sharpness
from curv._monitor.step import Measurement
from curv._stats.estimate import Estimate


class MonitorLog:
    """Only the `leading` rank opens files and warns."""

    def __init__(self, logdir: str | os.PathLike[str] | None, wandb_project: str | None, leading: bool) -> None:
        self._leading = leading
        self._warned: set[str] = set()
        self._named: set[str] = set()
        self.run: RunLog | None = None
        if logdir is not None and leading:
            with self.failure_warns("open its logs"):
                self.run = RunLog(logdir, wandb_project=wandb_project)

    def warn_once(self, message: str, topic: str = "") -> None:
        if self._leading and (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self._tell(message)

    def _tell(self, message: str) -> None:
        warnings.warn(f"curv.Monitor {message}.", stacklevel=5)

    def explain(self, measurement: Measurement) -> None:
        """Say, once, how a measurement falls short of all parameters and single examples."""
        if measurement.coarse:
            self.warn_once(f"compares whole micro-batches, which is noisier, because {measurement.coarse}")
        if measurement.joined:
            self.warn_once(
                "sees several calls of the model in one backward pass, and counts each call's examples as new. If they "
                "belong together (siamese, multi-view, recurrent), the noise scale is wrong: monitor one module whose "
                "forward makes all the calls"
            )
        if new := [name for name in measurement.left_out if name not in self._named]:
            self._named.update(new)
            listed = "; ".join(f"`{name}` ({measurement.left_out[name]})" for name in new[:8])
            more = f"; and {len(new) - 8} more, listed in `left_out`" if len(new) > 8 else ""
            share = f"{measurement.step.covered:.1%} of the squared gradient norm"
            self.warn_once(f"covers {share}. It leaves out {listed}{more}")

    def explain_sharpness(self, found: Sharpness, step: int) -> None:
        if found.is_hurried:
            effect = (
                "it errs low, and a stable rate errs high or is missing"
                if found.is_rough
                else "it comes with no stable rate"
            )
            self.warn_once(f"hurried the sharpness at step {step} to save time, so {effect}. Later ones are full")

    @contextmanager
    def failure_warns(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.warn_once(f"could not {action}: {type(error).__name__}: {str(error).rstrip('.')}", action)

    def scalars(self, step: int, values: Callable[[], Mapping[str, float]]) -> None:
        """`values` is called only if there is a log to write to."""
        self.write(lambda run: run.scalars(step, values()))

    def write(self, action: Callable[[RunLog], None]) -> None:
        if self.run:
            with self.failure_warns("write its logs"):
                action(self.run)


def new_run_folder(root: str | os.PathLike[str], name: str) -> Path:
    """A path that no other run has. It is not `{root}/curv`, which would shadow the package."""
    return Path(root, "runs", "curv", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def estimate_tags(tag: str, estimate: Estimate) -> dict[str, float]:
    return {tag: estimate.value, f"{tag}_low": estimate.low, f"{tag}_high": estimate.high}


def parameter_tags(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return {
        tag: value
        for name, estimate in estimates.items()
        for tag, value in estimate_tags(f"{parameter_tag(name)}/noise_scale", estimate).items()
    }


def layer_of(parameter: str) -> str:
    """The name of the parameter's module; for a parameter of the model itself, its own."""
    return parameter.rpartition(".")[0] or parameter


def by_layer(values: Mapping[str, float]) -> dict[str, float]:
    """The sums of the parameters' values, in the order of their layers."""
    sums: dict[str, float] = {}
    for parameter, value in values.items():
        layer = layer_of(parameter)
        sums[layer] = sums.get(layer, 0.0) + value
    return sums


def layer_shares(figure: str, values: Mapping[str, float]) -> dict[str, float]:
    """Each layer's share of the parameters' values, by tag. One that is not finite spoils only its own."""
    sums = by_layer(values)
    total = math.fsum(filter(math.isfinite, sums.values())) or 1.0
    return {f"{layer}/{figure}": value / total for layer, value in sums.items()}
