"""A Monitor's checkpoint: builtins only, so that it passes through JSON and a weights-only `torch.load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curv._errors import InputError
from curv._files import check_version
from curv._monitor.window import StepMoments, Window
from curv._stats.estimate import Estimate

VERSION = 1


@dataclass(frozen=True)
class _Labelled(Estimate):
    _label: str = ""

    def __str__(self) -> str:
        return super().__str__() + self._label


@dataclass
class MonitorState:
    names: list[str]
    preconditioned: bool
    window: Window
    steps: int = 0
    skipped: int = 0
    left_out: dict[str, str] = field(default_factory=dict)
    joined: bool = False  # as `Measurement.joined`, at any step since the start or the resumption

    def total(self, params: Any) -> Estimate:
        """The window's estimate, labelled wherever it may not be the whole model's."""
        caveats = {
            f"for the subset params={params!r}": params is not None,
            f"leaving out {len(self.left_out)} of {len(self.names)} parameters": self.left_out,
            "if each call of the model had new examples": self.joined,
        }
        label = "".join(f", {text}" for text, applies in caveats.items() if applies)
        return _Labelled(**vars(self.window.total()), _label=label) if label else self.window.total()

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "parameters": list(self.names),
            "preconditioned": self.preconditioned,
            "steps": self.steps,
            "skipped": self.skipped,
            "left_out": dict(self.left_out),
            "window": [_entry(step) for step in self.window.steps],
        }

    def resumed(self, saved: Mapping[str, Any]) -> "MonitorState":
        """The state in `saved`. Raises if it was measured on other parameters or in other coordinates."""
        check_version(saved.get("version") if isinstance(saved, Mapping) else None, VERSION, "The Monitor's state")
        try:
            names, preconditioned = list(saved["parameters"]), saved["preconditioned"]
            steps = [_step(entry, len(names)) for entry in saved["window"]]
            rest = int(saved["steps"]), int(saved["skipped"]), dict(saved["left_out"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The Monitor's state is damaged ({error!r}).") from error
        if names != self.names or preconditioned != self.preconditioned:
            raise InputError(
                "The state was measured on other parameters or in other coordinates. "
                "Resume with the same model, params= and optimizer=."
            )
        return MonitorState(names, preconditioned, Window(self.window.length, steps), *rest)


def _entry(step: StepMoments) -> dict[str, Any]:
    moments = [list(pair) for pair in zip(step.sq_norms, step.variances, strict=True)]
    return {"moments": moments, "covered": step.covered, "examples": step.examples, "tokens": step.tokens}


def _step(entry: Mapping[str, Any], parameters: int) -> StepMoments:
    moments = np.array(entry["moments"], dtype=float).reshape(parameters, 2)
    step = StepMoments.of(moments.tolist(), *(float(entry[key]) for key in ("covered", "examples", "tokens")))
    if not (np.isfinite(moments).all() and step.examples > 0):
        raise ValueError("a step has no examples, or moments that are not finite")
    return step
