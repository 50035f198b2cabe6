"""Everything that `curv run` puts around a script."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from curv import _torch
from curv._cli.follower import Follower, Settings, is_leading, planned_part
from curv._cli.losses import Losses, refused_losses
from curv._cli.verdict import verdict
from curv._distributed import Ranks
from curv._monitor.time_share import Allowance, Overhead

MAX_OPTIMIZERS = 8
_REVIEW_STEPS = 500
_IDLE_STEPS = 50  # of other optimizers, after which one's measurement is called off
_NO_STEP = "saw backward passes but no torch.optim step (a GradScaler skips those whose gradients are not finite)"


class Session:
    """Follows each optimizer that steps inside the block, and prints the verdict at its end. It raises nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._process = settings, os.getpid()
        # A script that starts the other ranks itself, as Lightning does, starts them without curv.
        self._launched_ranks = os.environ.get("WORLD_SIZE" if "RANK" in os.environ else "SLURM_NTASKS")
        self._leading = is_leading()
        self._overhead, self._upkeep = Overhead(), Allowance(settings.share)
        self._losses, self._hooks = Losses(), ExitStack()
        self._followers: dict[int, Follower] = {}  # by the id of a living optimizer
        self._opened: list[Follower] = []
        self._last_steps: dict[Follower, int] = {}
        self._entered: Follower | None = None
        self._refused: list[Tensor | float] = []
        self._found = self._steps = 0
        self._notes: dict[str, str] = {}
        self._share, self._reviewed = settings.share * planned_part(0), (0.0, 0.0)
        self._guarded_after_backward = self._guarded(self._after_backward)

    def __enter__(self) -> None:
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._guarded(self._before_update)))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._guarded(self._after_update)))
        self._hooks.enter_context(_torch.before_backward(self._guarded(self._before_backward)))

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        if os.getpid() != self._process:
            return
        try:
            with self._upkeep:
                with suppress(Exception):  # the error may have been the device's
                    self._refused = refused_losses(frames)
                for key in list(self._followers):
                    self._release(key)
                self._hooks.close()
            if not self._opened and self._losses.values:
                self._notes["untaken"] = _NO_STEP
            text = verdict(self._opened, self._settings.folder, self._overhead, self._upkeep, self._notes.values())
        except Exception as failure:
            text = f"curv: no verdict ({type(failure).__name__}: {failure}). The logs are in {self._settings.folder}"
        if self._leading:
            with suppress(OSError, ValueError):  # the script may have closed either
                sys.stdout.flush()
            with suppress(OSError, ValueError):
                print(text, file=sys.stderr)

    def _guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if os.getpid() == self._process:
                try:
                    with self._upkeep:
                        return hook(*arguments)
                except Exception as error:
                    self._notes.setdefault("failure", f"failed at step {self._steps}: {type(error).__name__}: {error}")
            return None

        return _torch.never_compiled(guarded)

    def _before_backward(
        self, roots: tuple[Any, ...], gradients: tuple[Any, ...]
    ) -> AbstractContextManager[None] | None:
        if self._losses.used and len(self._followers) > 1:  # the passes so far were for the optimizer that has stepped
            for follower in self._followers.values():
                if follower.monitor and follower.monitor._sharpness.watch:
                    follower.monitor._sharpness.watch.forget()
        self._losses.add(roots, gradients)
        if self._entered and not self._entered.wants_gradients:  # in a closure, as Lightning's, the loss comes late
            self._entered.before_update(self._losses.values)
        wanted = Ranks().count > 1 or any(each.wants_gradients for each in self._followers.values())
        return self._taking_gradients() if wanted else None

    @contextmanager
    def _taking_gradients(self) -> Iterator[None]:
        yield
        self._guarded_after_backward()

    def _after_backward(self) -> None:
        self._losses.after_backward()
        for follower in list(self._followers.values()):
            if follower.wants_gradients:
                follower.after_backward()

    def _before_update(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._entered = None
        if follower := self._followers.get(id(optimizer)) or self._follow(optimizer):
            follower.before_update([] if self._losses.used else self._losses.values)
            self._entered = follower

    def _after_update(self, optimizer: Optimizer, *arguments: Any) -> None:
        follower, self._entered, losses = self._entered, None, self._losses.take()
        if follower is None or follower is not self._followers.get(id(optimizer)):
            return  # where one optimizer's step runs another's, the inner one counts
        if follower.log is None:
            self._open(follower)
        follower.after_update(losses)
        self._steps = self._last_steps[follower] = self._steps + 1
        if self._steps % _REVIEW_STEPS == 0:
            self._review_upkeep()
        for other, step in self._last_steps.items():
            if self._steps - step == _IDLE_STEPS and other.monitor:
                other.monitor.stand_down()

    def _follow(self, optimizer: Optimizer) -> Follower | None:
        if self._found == MAX_OPTIMIZERS:
            self._notes["many"] = f"follows only the first {MAX_OPTIMIZERS} optimizers"
            return None
        self._found += 1
        self._leading = is_leading()
        follower = self._followers[id(optimizer)] = Follower(optimizer, self._settings, self._overhead)
        weakref.finalize(optimizer, self._guarded(self._release), id(optimizer))
        return follower

    def _open(self, follower: Follower) -> None:
        self._opened.append(follower)
        subfolder = f"optimizer-{len(self._opened)}" if len(self._opened) > 1 else ""
        follower.open(self._settings.folder / subfolder, self._launched_ranks == str(Ranks().count))
        self._divide_time()

    def _release(self, key: int) -> None:
        # A new mapping, because the collector may call this in the middle of a loop over the old one.
        followers = self._followers = dict(self._followers)
        if follower := followers.pop(key, None):
            untaken = self._refused or ([] if self._losses.used else self._losses.values)
            follower.close(untaken if self._last_steps.get(follower) == self._steps else [])
            self._divide_time()

    def _review_upkeep(self) -> None:
        """What every step costs comes out of the measurements' time. It only matters when steps are very short."""
        (spent, trained), self._reviewed = self._reviewed, (self._upkeep.spent, self._overhead.training_seconds)
        if trained:  # the first stretch holds the cost of starting
            upkeep = (self._upkeep.spent - spent) / max(self._overhead.training_seconds - trained, 1e-9)
            planned = self._settings.share * planned_part(self._overhead.training_seconds)
            self._share = max(planned - upkeep, planned / 4)
            self._divide_time()

    def _divide_time(self) -> None:
        active = [follower for follower in self._followers.values() if follower.log]
        for follower in active:
            follower.set_share(self._share / len(active))
