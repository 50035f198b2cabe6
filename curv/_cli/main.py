"""The command line of `curv run` and `curv report`."""

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from curv._cli.follower import Settings
from curv._cli.script import Script
from curv._cli.session import Session
from curv._errors import CurvError
from curv._logs.jsonl import FILE_NAME
from curv._monitor.log import new_run_folder
from curv._monitor.time_share import DEFAULT_SHARE
from curv._page import write_page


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
    folder = options.logdir or new_run_folder(".", stem)
    with Session(Settings(_unused(folder.expanduser().absolute()), options.wandb, options.time_share)):
        script.run()


def _unused(folder: Path) -> Path:
    """Steps count from 0 in each run, so two runs in one log would share their findings."""
    candidates = chain([folder], (folder / f"run-{number}" for number in count(2)))
    return next(each for each in candidates if not os.path.exists(each / FILE_NAME))


def _report(options: argparse.Namespace) -> None:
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
        share = 0
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, as in 0.05 or 5%, not {text!r}")
    return share


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="curv", description="Diagnose a PyTorch training run.")
    commands = parser.add_subparsers(required=True, metavar="{run,report}")

    about = "Run a training script unchanged, then print a verdict and write report.html."
    usage = "curv run [options] (script.py | -m module) [its arguments]"
    run = commands.add_parser("run", help=about, description=about, usage=usage, allow_abbrev=False)
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("--logdir", type=Path, metavar="DIR", help="for logs and report (default: new, in runs/curv)")
    run.add_argument("--wandb", metavar="PROJECT", help="also log to wandb")
    run.add_argument(
        "--time-share",
        type=_share,
        default=DEFAULT_SHARE,
        metavar="SHARE",
        help="what curv may add to the run's time (default: %(default)s)",
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(command=_run, refuse=run.error)

    about = "Write one page from log folders or saved results. Several are compared."
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("sources", type=Path, nargs="+", metavar="DIR", help="a log folder, or a saved result")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html, in DIR if it is one")
    report.set_defaults(command=_report)
    return parser
