"""What a run's log shows to be wrong, in plain words."""

from curv._findings.finding import Finding
from curv._findings.rules import findings

__all__ = ["Finding", "findings"]
