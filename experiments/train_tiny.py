"""Train a small MLP on MNIST digits, and log the curvature and gradient noise of every layer."""

import argparse
import gc
import itertools
import json
import os
import shlex
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tqdm import tqdm

import curv
from curv_experiments.autograd_check import check_report
from curv_experiments.command_line import Parser, device, number, one_line_errors
from curv_experiments.digits import Split, download_digits, load_digits
from curv_experiments.tiny_training import Training

WANDB_PROJECT = "curv_train_tiny"


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add, count = parser.add_argument, number(int, 1)

    def switch(name: str, default: int, meaning: str) -> None:
        add(name, type=int, choices=(0, 1), nargs="?", const=1, default=default, help=meaning)

    add("--stats_steps", type=count, default=50, help="rounds of validation, statistics and training")
    add("--train_steps", type=number(int, 0), default=10, help="updates in a round")
    add("--train_batch_size", type=count, default=64, help="examples in an update, over all ranks")
    add("--stats_batch_size", type=count, default=64, help="examples in the fixed batch for the statistics")
    add("--dataset_size", type=count, default=4000, help="training digits")
    add("--data_width", type=number(int, 1, 28), default=8, help="pixels along a digit's side")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder with MNIST's IDX files, in place of the shipped digits",
    )
    switch("--download", 0, "first fetch MNIST into --data, or into ~/.cache/curv/mnist")
    add("--method", choices=("gradient", "newton"), default="gradient", help="the direction of an update")
    add("--lr", type=number(float, 0, 1e30), default=0.03, help="learning rate")
    add("--weight_decay", type=number(float, 0, 1), default=1e-3, help="shrinkage after each update")
    add("--lmb", type=number(float, 1e-30), default=1e-3, help="damping, for iH_* and Newton steps")
    switch("--nonlin", 1, "put ReLUs between the layers")
    add("--stats_method", choices=("auto", "exact", "kron", "ekfac"), default="auto", help="how H is obtained")
    switch("--skip_stats", 0, "only train and validate")
    switch("--autograd_check", 0, "compare the statistics with plain autograd in each round")
    add("--logdir", type=Path, default="runs/train_tiny", help="log folder; gets a number if it is in use")
    add("--tags", nargs="*", metavar="GLOB", help="give TensorBoard and wandb only these tags, and the summary")
    switch("--wandb", 0, f"also log to the wandb project {WANDB_PROJECT}")
    add("--seed", type=number(int, 0, 2**63 - 1), default=0, help="for the weights and the order of the data")
    add("--device", type=device, default="cpu", help="a torch device")
    flags = parser.parse_args(argv)
    if flags.skip_stats and flags.autograd_check:
        parser.error("--autograd_check 1 checks the statistics, which --skip_stats 1 leaves out")
    if flags.download and flags.data is None:
        flags.data = Path("~/.cache/curv/mnist")
    return flags


class TrainingLogger:
    """Measures and logs a run. Only rank 0 has one."""

    def __init__(self, flags: argparse.Namespace, training: Training) -> None:
        self.flags = flags
        self.training = training
        self.batch = tuple(part[: flags.stats_batch_size] for part in training.data)
        self.folder = claim_folder(flags)
        project = WANDB_PROJECT if flags.wandb else None
        self.log = curv.RunLog(self.folder, wandb_project=project, tags=flags.tags, step_unit="examples")
        self.progress = tqdm(total=flags.stats_steps, unit="round")
        self.latest_report: tuple[int, curv.Report] | None = None
        self.latest_validation: tuple[int, dict[str, float]] | None = None

    def validated(self, validation: dict[str, float]) -> None:
        self.latest_validation = self.training.examples, validation
        self.progress.set_postfix(validation, refresh=False)
        self.log.scalars(self.training.examples, validation)

    def measure(self) -> None:
        flags, model, step = self.flags, self.training.model, self.training.examples
        extras: dict[str, float] = {}
        with timed(extras, "stats"):
            report = curv.analyze(
                model,
                self.batch,
                F.cross_entropy,
                method=flags.stats_method,
                lmb=flags.lmb,
                distributed=False,
            )
        with timed(extras, "log"):
            self.log.report(step, report)
        self.latest_report = step, report
        if flags.autograd_check:
            with timed(extras, "autograd_check"):
                extras["autograd_check_error"] = check_report(report, model, *self.batch)
        self.log.scalars(step, extras)

    def round_done(self, values: dict[str, float]) -> None:
        if self.training.noise_scale is not None:
            values["noise_scale"] = self.training.noise_scale.get_gns()
        self.log.scalars(self.training.examples, values)
        self.log.flush()
        self.progress.update()

    def finish(self) -> None:
        """Close the logs and print the summary, however the run ended."""
        self.progress.close()
        self.log.close()
        if self.latest_report:
            step, report = self.latest_report
            report.save(self.folder / "report.npz")
            print(f"\nAfter {step} training examples:\n{report}")
        if self.latest_validation:
            step, values = self.latest_validation
            print(f"\nHeld out, after {step} training examples: ", end="")
            print(f"loss {values['val_loss']:.4f}, accuracy {values['val_accuracy']:.1%}")
        if self.training.noise_scale is not None:
            print(f"Gradient noise scale: {self.training.noise_scale.get_gns():.3g} examples")
        page = curv.write_page(self.folder, self.folder / "report.html")
        print(f"\nTo browse the spectra and statistics, open\n\n  {page}\n")
        print(f"or run\n\n  {tensorboard_command(self.folder, self.flags.stats_steps)}\n")


def claim_folder(flags: argparse.Namespace) -> Path:
    """The first of `logdir`, `logdir-2`, ... that is new or empty, with the flags written into it."""
    wanted = Path(os.path.abspath(os.path.expanduser(flags.logdir)))
    # A numbered sibling of the working folder would lie outside it.
    wanted = wanted / "train_tiny" if Path.cwd().is_relative_to(wanted) else wanted
    for attempt in itertools.count(1):
        folder = wanted if attempt == 1 else Path(f"{wanted}-{attempt}")
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            # Of two runs that start together, only one can create the file.
            with suppress(FileExistsError), (folder / "flags.json").open("x") as file:
                json.dump(vars(flags), file, default=str, indent=2)
                break
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def tensorboard_command(folder: Path, rounds: int) -> str:
    program = "tensorboard" if shutil.which("tensorboard") else f"{sysconfig.get_path('scripts')}/tensorboard"
    # TensorBoard keeps only ten pictures of each tag unless told otherwise.
    return shlex.join([program, "--logdir", str(folder), "--samples_per_plugin", f"images={rounds}"])


@contextmanager
def timed(values: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    values[f"time/{name}"] = 1000 * (time.perf_counter() - start)


def run_rounds(flags: argparse.Namespace, training: Training, held_out: Split, logger: TrainingLogger | None) -> None:
    for _ in range(flags.stats_steps):
        values: dict[str, float] = {}
        with timed(values, "validate"):
            validation = training.validate(held_out)  # on every rank, so that all see a divergence
        if logger:
            logger.validated(validation)
            if not flags.skip_stats:
                logger.measure()
        with timed(values, "train"):
            losses = [training.update() for _ in range(flags.train_steps)]
        if losses:
            values["train_loss"] = sum(losses) / len(losses)
        if logger:
            logger.round_done(values)
    validation = training.validate(held_out)
    if logger:
        logger.validated(validation)


def train(flags: argparse.Namespace) -> None:
    splits = load_digits(width=flags.data_width, train_size=flags.dataset_size, folder=flags.data, seed=flags.seed)
    seen, held_out = (Split(x.to(flags.device), y.to(flags.device)) for x, y in splits)
    training = Training(flags, seen)
    logger = TrainingLogger(flags, training) if training.rank == 0 else None
    try:
        run_rounds(flags, training, held_out, logger)
    finally:
        if logger:
            logger.finish()


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """A process group that is fully destroyed after the block. A thread left running at exit aborts the process."""
    import_module("torch.distributed.nn")  # imported later, it would hold the group in its default arguments
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        gc.collect()  # DDP holds the group too, and is part of a cycle
        dist.destroy_process_group()


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags = parse_flags(argv)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    with ExitStack() as stack:
        if "OMP_NUM_THREADS" not in os.environ:
            # On matrices this small, threads gain little, and wait long for each other when the cores are busy.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if flags.download and local_rank == 0:
            print(f"Fetching MNIST into {flags.data}", file=sys.stderr)
            download_digits(flags.data)
        if dist.is_torchelastic_launched():
            if flags.device.type != "cpu":
                flags.device = torch.device(flags.device.type, local_rank)
                torch.get_device_module(flags.device).set_device(flags.device)
            stack.enter_context(process_group(flags.device))  # waits for the download
        train(flags)


if __name__ == "__main__":
    main()
