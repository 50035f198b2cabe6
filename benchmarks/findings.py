"""How often curv names the bug in a training script, and how often it alarms on a healthy one.

    python benchmarks/findings.py check dev
    python benchmarks/findings.py run dev 'stale*' healthy_gan --keep runs/findings

A script in bugs/ is named after the check that should find its bug, and the argument `fixed` removes the bug. Fixed
scripts and those named healthy_* should get no finding. `python` runs the scripts without curv, for their losses.
"""

import argparse
import ast
import atexit
import gc
import json
import os
import re
import runpy
import shutil
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

BUGS = Path(__file__).resolve().with_name("bugs")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


class Case(NamedTuple):
    script: Path
    is_fixed: bool = False

    @property
    def name(self) -> str:
        return self.script.stem + ".fixed" * self.is_fixed

    @property
    def bug(self) -> str | None:
        """The check that should find something."""
        is_healthy = self.is_fixed or self.script.stem.startswith("healthy_")
        return None if is_healthy else self.script.stem.replace("_", "-")

    def arguments(self, command: str, logdir: Path) -> list[str]:
        """What follows `python` on the command line."""
        launcher = TORCHRUN if "init_process_group" in self.script.read_text() else []
        curv = [] if command == "python" else ["-m", "curv", command, "--logdir", str(logdir)]
        return [*launcher, *curv, str(self.script), *["fixed"] * self.is_fixed]


class Outcome(NamedTuple):
    case: Case
    found: list[str]  # the checks, in the order in which they are printed
    failure: str | None = None

    @property
    def grade(self) -> str:
        if self.failure:
            return "failed"
        if not self.case.bug:
            return "false alarm" if self.found else "quiet"
        if not self.found:
            return "missed"
        return "named first" if self.found[0] == self.case.bug else "wrong cause first"


def cases(folder: Path, patterns: list[str]) -> list[Case]:
    """Those whose name, or whose script's, matches a pattern. Scripts that load no framework come first."""
    scripts = [script for script in sorted(folder.glob("*.py")) if script.stem != "common"]
    scripts.sort(key=lambda script: bool(re.search("import lightning|from transformers", script.read_text())))
    every = [Case(script, is_fixed) for script in scripts for is_fixed in (False, True)[: 1 + bool(Case(script).bug)]]
    return [case for case in every if any(fnmatch(case.name, p) or fnmatch(case.script.stem, p) for p in patterns)]


def preload(script: Path) -> None:
    """Import the script's libraries here, so that its forked process need not. They take longer than its training."""
    import torch._dynamo  # noqa: F401  (the first optimizer imports it)

    for node in ast.parse(script.read_text()).body:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "common"):
            exec(ast.unparse(node), {})
    gc.freeze()


def launch(arguments: list[str], folder: Path, is_fresh: bool) -> int:
    """Run `python ARGUMENTS` in `folder`, in a fork of this process or a fresh one, and return its exit status."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        os.chdir(folder)
        output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if is_fresh:
            os.execv(sys.executable, [sys.executable, *arguments])
        elif arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def record(case: Case, command: str, folder: Path, is_fresh: bool) -> None:
    """Leave the case's output, logs and exit status in `folder`, unless an earlier call has."""
    if (folder / "status").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if not is_fresh:
        preload(case.script)
    (folder / "status").write_text(str(launch(case.arguments(command, folder / "log"), folder, is_fresh)))


def read_outcome(case: Case, logdir: Path, rescore: bool = False) -> Outcome:
    """With `rescore`, today's checks first judge the log again."""
    if not (file := logdir / "verdict.json").exists():
        return Outcome(case, [], "there is no verdict")
    if rescore:
        from curv._checks.verdict import Verdict

        Verdict.of(logdir, json.loads(file.read_text())["failure"] or "", []).save(logdir)
    verdict = json.loads(file.read_text())
    found = [finding["check"] for run in verdict["runs"] for finding in run["findings"]]
    return Outcome(case, found, verdict["failure"] or (None if verdict["runs"] else "no step was recorded"))


def summary(outcomes: list[Outcome]) -> str:
    buggy, healthy = ([each for each in outcomes if bool(each.case.bug) == side] for side in (True, False))
    rows = {
        "Bugs named": [each.case.bug in each.found for each in buggy],
        "Bugs named first": [each.grade == "named first" for each in buggy],
        "Wrong causes named first": [each.grade == "wrong cause first" for each in buggy],
        "Healthy runs alarmed": [bool(each.found) for each in healthy],
        "Runs that failed": [each.grade == "failed" for each in outcomes],
    }
    lines = [f"| {name} | {sum(row)} of {len(row)} | {sum(row) / len(row):.0%} |" for name, row in rows.items() if row]
    return "\n".join(["| | Runs | Share |", "| --- | --- | --- |", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["check", "run", "python"])
    parser.add_argument("set", choices=[each.name for each in sorted(BUGS.glob("[a-z]*")) if each.is_dir()])
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'healthy*' or '*.fixed'")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep logs and output here, and resume from them")
    parser.add_argument("--rescore", action="store_true", help="run the checks again on the kept logs")
    parser.add_argument("--fresh", action="store_true", help="start a new Python for each run, as a user does")
    options = parser.parse_intermixed_args()
    if not (chosen := cases(BUGS / options.set, options.names)):
        parser.error(f"no script in {BUGS / options.set} matches {' '.join(options.names)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in chosen:
            folder = Path(options.keep or scratch, options.set, options.command, case.name).resolve()
            record(case, options.command, folder, options.fresh)
            if options.command == "python":
                losses = re.findall("held-out loss .*", (folder / "output.txt").read_text())
                print(f"{case.name:36}{losses[-1] if losses else 'failed'}")
            else:
                outcomes.append(outcome := read_outcome(case, folder / "log", options.rescore))
                print(f"{case.name:36}{outcome.grade:20}{outcome.failure or ', '.join(outcome.found)}".rstrip())
    if outcomes:
        print(f"\n{summary(outcomes)}")


if __name__ == "__main__":
    main()
