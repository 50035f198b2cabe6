"""The SNR sweep's files: the points as JSON, the settings beside them, and the plot."""

import json
import math
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from curv import CurvError
from curv._files import check_version, replacing

Point = Mapping[str, Any] | None  # None for a point that failed
Points = dict[str, dict[int, Point]]

VERSION = 1
FIELDS = ("snr", "mean", "var")
LABELS = {"grpo": "GRPO", "reinforce_with_baseline": "RLOO", "reinforce_with_p_normalization": "MaxRL"}
STORED_NAMES = {spelling: name for name, label in LABELS.items() for spelling in (name, label.lower())}


class SweepFile:
    """The points of one sweep. Opening resumes the file if its settings match, and else moves it aside."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self.points: Points = {}
        self._sidecar: dict[str, Any] = {"version": VERSION, "settings": settings, "intervals": {}}
        if path.is_dir():
            raise CurvError(f"{path} is a folder; --output names a file, such as {path / 'snr.json'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            stored = _read_json(settings_path(path)) if settings_path(path).exists() else {}
            check_version(stored.get("version", VERSION), VERSION, settings_path(path))
            if stored.get("settings") == settings:
                self.points, self._sidecar = read_points(path), self._sidecar | stored
            else:
                print(f"{path} was made with other settings, and is kept as {_move_aside(path)}")
        _write_json(settings_path(path), self._sidecar)

    def has(self, estimator: str, rollouts: int) -> bool:
        return self.points.get(estimator, {}).get(rollouts) is not None

    def save(self, estimator: str, rollouts: int, point: Point) -> None:
        if point is not None:
            if "low" in point:
                interval = [_finite(point["low"]), _finite(point["high"])]
                self._sidecar["intervals"].setdefault(estimator, {})[str(rollouts)] = interval
                _write_json(settings_path(self.path), self._sidecar)
            point = {field: _finite(point[field]) for field in FIELDS}
        self.points.setdefault(estimator, {})[rollouts] = point
        _write_json(self.path, {name: dict(sorted(curve.items())) for name, curve in self.points.items()})


def settings_path(path: Path) -> Path:
    return path.with_suffix(".settings.json")


def read_points(path: Path) -> Points:
    """Read {estimator: {N: {"snr", "mean", "var"} or null}}."""
    points: Points = {}
    for estimator, curve in _read_json(path).items():
        if not isinstance(curve, dict):
            raise CurvError(f"{path}: {estimator!r} must map numbers of rollouts to points, not be {curve!r:.40}")
        points[estimator] = {}
        for rollouts, point in curve.items():
            if not rollouts.isdecimal() or int(rollouts) < 1:
                raise CurvError(f"{path}: {rollouts!r} under {estimator!r} is not a number of rollouts")
            snr = point.get("snr", "missing") if isinstance(point, dict) else "missing"
            if point is not None and type(snr) not in (int, float, type(None)):
                raise CurvError(
                    f'{path}: {estimator!r} at N = {rollouts} must be null or have a number as "snr", '
                    f"not {json.dumps(point):.80}"
                )
            points[estimator][int(rollouts)] = point
    return points


def plot(points: Points, path: Path) -> None:
    """Draw SNR against N. A point that is null, or not positive and finite, leaves a gap."""
    from matplotlib.figure import Figure

    curves = {name: {n: _height(curve[n]) for n in sorted(curve)} for name, curve in points.items()}
    if all(math.isnan(snr) for curve in curves.values() for snr in curve.values()):
        raise CurvError("there is nothing to plot: no point has a positive, finite SNR")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(list(curve), list(curve.values()), "o-", markersize=4)[0] for curve in curves.values()]
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="rollouts per example, N", ylabel="gradient SNR")
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, [LABELS.get(STORED_NAMES.get(name, ""), name) for name in curves]).texts:
        text.set_parse_math(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _height(point: Point) -> float:
    snr = point["snr"] if point else None
    return snr if snr is not None and 0 < snr < math.inf else math.nan


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has neither NaN nor infinity


def _move_aside(path: Path) -> Path:
    kept = next(free for i in count(1) if not (free := path.with_suffix(f".{i}{path.suffix}")).exists())
    path.rename(kept)
    if settings_path(path).exists():
        settings_path(path).replace(settings_path(kept))
    return kept


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CurvError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CurvError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def _write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
