"""The checks. Each is a function of one log, in a file whose docstring says what it finds."""

from curv._checks.finding import Finding, NotChecked
from curv._checks.registry import Results, run_checks

__all__ = ["Finding", "NotChecked", "Results", "run_checks"]
