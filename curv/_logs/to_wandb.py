"""Writes log entries to Weights & Biases: to the user's active run if there is one, or else to a new run.

wandb depends on a login and a network, so its failures are only warnings.
"""

import atexit
import io
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from curv._errors import from_signal_handler
from curv._logs.log_entry import Entry

POLL_SECONDS = 2.0


class WandbLogger:
    def __init__(self, folder: Path, project: str, warn: Callable[[str], None] = warnings.warn) -> None:
        self._folder, self._project, self._warn = folder, project, warn
        self._target: _OwnRun | _UsersRun | None = None
        self._on = True
        self._process = os.getpid()

    def write(self, entry: Entry) -> None:
        if not self._on:
            return
        with self._warn_and_stop():
            import wandb

            if wandb.run is not None and not (self._target and self._target.run is wandb.run):
                self._leave()
                self._enter(_UsersRun(wandb.run, self._folder))
            elif self._target is None:
                self._enter(_OwnRun(self._folder, self._project))
            if self._target and (entry.scalars or entry.histograms or entry.pictures):
                self._target.log(entry)

    def close(self) -> None:
        if os.getpid() == self._process:  # not in a forked worker
            self._on = False
            with self._warn_and_stop():
                self._leave()

    def _enter(self, target: "_OwnRun | _UsersRun") -> None:
        self._target = target
        atexit.register(self.close)  # registered after wandb's own hook, so it runs before that

    def _leave(self) -> None:
        target, self._target = self._target, None
        if target is not None:
            atexit.unregister(self.close)
            target.leave()

    @contextmanager
    def _warn_and_stop(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            self._on = False
            with suppress(Exception):
                self._leave()
            self._warn(f"wandb failed and is now off; the other logs go on: {error}")


class _OwnRun:
    """A run that curv starts. It does not set `wandb.run`, and is finished if the user later calls `wandb.init`."""

    _open: ClassVar[int] = 0
    _users_reinit: ClassVar[Any] = None

    def __init__(self, folder: Path, project: str) -> None:
        import wandb

        self._settings = wandb.setup().settings
        self.run = wandb.init(
            project=project,
            name=folder.resolve().name,
            dir=folder,
            id=os.urandom(6).hex() if _OwnRun._open else None,  # only one run can have WANDB_RUN_ID
            reinit="create_new",
            settings=wandb.Settings(login_timeout=30, console="off"),  # the timeout ends an unanswered prompt
        )
        # wandb drops rows whose own step does not rise, so ours is a column.
        self.run.define_metric("*", step_metric="step")
        if not _OwnRun._open:
            _OwnRun._users_reinit = self._settings.reinit
            if self._settings.reinit == "default":  # under which `wandb.init()` would return this run
                self._settings.reinit = "finish_previous"
        _OwnRun._open += 1

    def log(self, entry: Entry) -> None:
        self.run.log({"step": entry.step} | _values(entry))

    def leave(self) -> None:
        _OwnRun._open -= 1
        if not _OwnRun._open:
            self._settings.reinit = _OwnRun._users_reinit
        self.run.finish()


class _UsersRun:
    """Adds `curv/...` values to the rows that the user logs in their own run.

    Committing a row would advance wandb's step, and wandb would then drop the user's `log(..., step=)` calls.
    So curv commits rows only at the end, and only if the user has logged none.
    """

    _prefixes: ClassVar[set[str]] = set()

    def __init__(self, run: Any, folder: Path) -> None:
        self.run = run
        self._prefix = f"curv_{folder.name}/" if "curv/" in self._prefixes else "curv/"
        run.define_metric(f"{self._prefix}*", step_metric=f"{self._prefix}step")
        self._shared = run.settings.mode == "shared"  # such a run has no step to disturb
        self._first_step: int = 0 if self._shared else run.step
        self._uncommitted: list[Entry] | None = None if self._shared else []  # kept until the user logs a row
        self._polled_at = time.monotonic()
        self._prefixes.add(self._prefix)

    def log(self, entry: Entry) -> None:
        if self._is_open():
            self.run.log(self._row(entry), commit=self._shared)
            if self._uncommitted is not None:
                self._uncommitted.append(entry)
                if time.monotonic() - self._polled_at >= POLL_SECONDS:
                    self._forget_if_user_logs()

    def leave(self) -> None:
        self._prefixes.discard(self._prefix)
        if self._uncommitted and self._is_open():
            self._forget_if_user_logs()
            for entry in sorted(self._uncommitted or (), key=lambda entry: entry.step):
                # Skip the first step, whose row holds the latest uncommitted value of every tag.
                self.run.log(self._row(entry), step=self._first_step + 1 + max(entry.step, 0))

    def _is_open(self) -> bool:
        import wandb

        return wandb.run is self.run

    def _forget_if_user_logs(self) -> None:
        self._polled_at = time.monotonic()
        if self.run.step != self._first_step:  # a call to wandb's service, too slow for every entry
            self._uncommitted = None

    def _row(self, entry: Entry) -> dict[str, Any]:
        values = {"step": entry.step} | _values(entry)
        return {self._prefix + tag.removeprefix("curv/"): value for tag, value in values.items()}


def _values(entry: Entry) -> dict[str, Any]:
    import wandb

    histograms = {tag: wandb.Histogram(np_histogram=histogram) for tag, histogram in entry.histograms.items()}
    pictures = {tag: wandb.Image(Image.open(io.BytesIO(png))) for tag, png in entry.pictures.items()}
    return {**entry.scalars, **histograms, **pictures}
