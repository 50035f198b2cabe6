"""What a Monitor writes. Whatever fails here is a warning, because training must go on."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from curv._errors import from_signal_handler
from curv._logs.log_entry import parameter_tag
from curv._logs.run_log import RunLog
from curv._logs.tags import estimate_tags
from curv._monitor.step_estimate import Measurement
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
        """Warns, once, that a measurement leaves out parameters or uses micro-batches instead of examples."""
        if measurement.fallback_reason:
            what = f"compares whole micro-batches, taken for {measurement.size:.3g} examples each, which is noisier"
            self.warn_once(f"{what}, because {measurement.fallback_reason}", measurement.fallback_reason)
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


def parameter_tags(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return {
        tag: value
        for name, estimate in estimates.items()
        for tag, value in estimate_tags(f"{parameter_tag(name)}/noise_scale", estimate).items()
    }
