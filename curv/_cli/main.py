"""The command line of `curv run`, `curv check` and `curv report`."""

import argparse
import atexit
import difflib
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from curv._cli.reporter_link import ReporterLink
from curv._cli.script import Script
from curv._errors import CurvError
from curv._record.children import PACKAGE_ROOT
from curv._record.settings import RunSettings
from curv._record.start import Recording

_STEPS, _SECONDS = 500, 300.0  # of `curv check`, if neither is given
_PRINT_NAMES = "import sys; sys.path[0] = sys.argv[1]; from curv._checks.registry import NAMES; print(*NAMES)"


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    options.command(options)


def _script_and_settings(options: argparse.Namespace) -> tuple[Script, RunSettings]:
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        options.refuse(f"name the script to run, as in: curv {options.name} train.py --epochs 3")
    script = Script(words[0], words[1:], options.module)
    if not script.is_module and not os.path.exists(script.name):
        options.refuse(f"there is no file {script.name!r}. Leave out `python`, and use -m for a module")
    stem = script.name if script.is_module else Path(script.name).stem
    settings = RunSettings.of(stem, options.logdir, options.wandb, options.time_share)
    return script, settings._replace(ignored=_ignored(options))


def _ignored(options: argparse.Namespace) -> list[str]:
    if not (names := [name.strip() for each in options.ignore for name in each.split(",")]):
        return []
    # In another process, because the checks load NumPy, which `curv run` must leave to the script.
    known = subprocess.check_output([sys.executable, "-c", _PRINT_NAMES, PACKAGE_ROOT], text=True).split()
    for name in names:
        if name not in known:
            guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
            options.refuse(f"--ignore: there is no check {name!r}.{guess} The checks are {', '.join(sorted(known))}")
    return names


def _check(options: argparse.Namespace) -> None:
    from curv._cli.trial import NOT_RECORDED, Trial

    script, settings = _script_and_settings(options)
    steps, seconds = (options.steps, options.seconds) if options.steps or options.seconds else (_STEPS, _SECONDS)
    try:
        folder = settings.claim(as_rank=settings.ranks > 1)
    except OSError as error:
        options.refuse(f"cannot make the log folder {settings.folder}: {error.strerror}. Choose one with --logdir")
    try:
        status = Trial(script, settings._replace(folder=str(folder), probes=True, steps=steps, seconds=seconds)).run()
    except Exception as error:  # Python would exit with 1, which means a finding
        print(f"curv: no verdict ({type(error).__name__}: {error}). The logs are in {folder}", file=sys.stderr)
        status = NOT_RECORDED
    sys.exit(status)


def _run(options: argparse.Namespace) -> None:
    script, settings = _script_and_settings(options)
    if settings.ranks > 1:
        with suppress(OSError):  # the recorder will meet the same error, and note it
            settings = settings._replace(folder=str(settings.claim(as_rank=True)))
    reporter = ReporterLink(settings, keeps_folder=options.logdir is not None)
    # The first exit handler runs last: after the script's own, and after its threads have ended.
    atexit.register(_end, script, Recording(settings), reporter, settings)
    script.run()


def _end(script: Script, recording: Recording, reporter: ReporterLink, settings: RunSettings) -> None:
    with suppress(KeyboardInterrupt):  # the reporter goes on alone
        recording.failure = script.failure or recording.failure
        notes = recording.end(script.variables())
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with suppress(OSError, ValueError):  # the script may have closed it
                stream.flush()
        if not reporter.report(recording.failure, notes):
            with suppress(OSError):
                os.write(2, os.fsencode(f"curv: its reporter has died. Run: curv report {settings.folder}\n"))


def _report(options: argparse.Namespace) -> None:
    from curv._page import write_page  # it loads NumPy, which `curv run` must leave to the script

    first = options.sources[0].expanduser()
    output = options.output or (first if first.is_dir() and len(options.sources) == 1 else Path()) / "report.html"
    try:
        print(write_page(options.sources, output))
    except CurvError as error:
        sys.exit(f"curv report: error: {error}")


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, as in 0.05 or 5%, not {text!r}")
    return share


def _steps(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _script_parser(commands: Any, name: str, about: str) -> argparse.ArgumentParser:
    usage = f"curv {name} [options] (script.py | -m module) [its arguments]"
    parser = commands.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("--logdir", type=Path, metavar="DIR", help="for logs and report (default: new, in runs/curv)")
    parser.add_argument("--ignore", action="append", default=[], metavar="NAME", help="skip a check; may be repeated")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(name=name, refuse=parser.error)
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="curv", description="Diagnose a PyTorch training run.")
    commands = parser.add_subparsers(required=True, metavar="{run,check,report}")

    about = "Run a training script unchanged, then print a verdict and write verdict.json and report.html."
    run = _script_parser(commands, "run", about)
    run.add_argument("--wandb", metavar="PROJECT", help="also log to wandb")
    run.add_argument(
        "--time-share",
        type=_share,
        default=0.0,
        metavar="SHARE",
        help="also measure sharpness and per-example noise, in this share of the run's time, such as 0.05",
    )
    run.set_defaults(command=_run)

    about = (
        f"Try a training script for {_STEPS} steps or {_SECONDS:.0f} seconds, look for bugs, and kill it. "
        "Exits with 0 on no finding, 1 on a finding, 3 if the script fails, and 4 if no training was recorded."
    )
    check = _script_parser(commands, "check", about)
    check.add_argument("--steps", type=_steps, default=0, metavar="N", help="stop after this many optimizer steps")
    check.add_argument("--seconds", type=_seconds, default=0, metavar="S", help="stop after training for this long")
    check.set_defaults(command=_check, wandb=None, time_share=0.0)

    about = "Write one page from log folders or saved results. Several are compared."
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("sources", type=Path, nargs="+", metavar="DIR", help="a log folder, or a saved result")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html, in DIR if it is one")
    report.set_defaults(command=_report)
    return parser
