"""The command line of `curv run` and `curv report`."""

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from curv._cli.reporter_link import ReporterLink
from curv._cli.script import Script
from curv._errors import CurvError
from curv._record.settings import RunSettings
from curv._record.start import Recording


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    options.command(options)


def _run(options: argparse.Namespace) -> None:
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        options.refuse("name the script to run, as in: curv run train.py --epochs 3")
    script = Script(words[0], words[1:], options.module)
    if not script.is_module and not os.path.exists(script.name):
        options.refuse(f"there is no file {script.name!r}. Leave out `python`, and use -m for a module")
    stem = script.name if script.is_module else Path(script.name).stem
    settings = RunSettings.of(stem, options.logdir, options.wandb, options.time_share)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="curv", description="Diagnose a PyTorch training run.")
    commands = parser.add_subparsers(required=True, metavar="{run,report}")

    about = "Run a training script unchanged, then print a verdict and write verdict.json and report.html."
    usage = "curv run [options] (script.py | -m module) [its arguments]"
    run = commands.add_parser("run", help=about, description=about, usage=usage, allow_abbrev=False)
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("--logdir", type=Path, metavar="DIR", help="for logs and report (default: new, in runs/curv)")
    run.add_argument("--wandb", metavar="PROJECT", help="also log to wandb")
    run.add_argument(
        "--time-share",
        type=_share,
        default=0.0,
        metavar="SHARE",
        help="also measure sharpness and per-example noise, in this share of the run's time, such as 0.05",
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(command=_run, refuse=run.error)

    about = "Write one page from log folders or saved results. Several are compared."
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("sources", type=Path, nargs="+", metavar="DIR", help="a log folder, or a saved result")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html, in DIR if it is one")
    report.set_defaults(command=_report)
    return parser
