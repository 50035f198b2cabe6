"""Recording in the processes that the script starts with `multiprocessing`, as `mp.spawn` does."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from curv._record.settings import RunSettings

# The child runs this before it has the parent's `sys.path`. If it fails, the child goes on unrecorded.
_START = """
import sys
sys.path.insert(0, root)
try:
    from curv._record.start import Recording, RunSettings
    Recording(RunSettings(*settings))
except ImportError:
    pass
finally:
    sys.path.remove(root)
"""
PACKAGE_ROOT = str(Path(__file__).parents[2])


class _StartsRecording:
    """Unpickling it starts a recording."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_START, {"root": PACKAGE_ROOT, "settings": tuple(self._settings)})


def record_in_spawned(settings: RunSettings) -> None:
    """Add to what a spawned process is sent before it imports the script. It ignores keys that it does not know."""
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.get_preparation_data

    @wraps(prepare)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return prepare(name) | {"curv": _StartsRecording(settings)}

    spawn.get_preparation_data = get_preparation_data


def when_child_ends(action: Callable[[int], None]) -> None:
    """Call `action(exit status)` in each child. A forked one runs no exit handlers."""
    process: Any = sys.modules["multiprocessing.process"].BaseProcess
    run = process._bootstrap

    @wraps(run)
    def _bootstrap(*args: Any, **options: Any) -> int:
        status = run(*args, **options)
        action(status)
        return status

    process._bootstrap = _bootstrap
