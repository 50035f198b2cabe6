"""Sweep the gradient's signal-to-noise ratio over the rollouts per example, for GRPO, RLOO and MaxRL.

With no arguments, the policy is a small classifier that is first trained on the shipped digits.
"""

import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import curv
from curv_experiments import images, policies
from curv_experiments.command_line import Parser, device, number, one_line_errors, sole_writer
from curv_experiments.snr_results import LABELS, STORED_NAMES, Point, SweepFile, plot, read_points

ROLLOUTS = [4**power for power in range(1, 11)]


def parse(argv: list[str] | None) -> Namespace:
    parser = Parser(__doc__)
    policy = parser.add_mutually_exclusive_group().add_argument
    policy("--model", help="a Hugging Face image classifier, by name or folder")
    policy("--checkpoint", type=Path, help="a checkpoint or state dict of torchvision's ResNet-50")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--cached_batch", type=Path, help="a .pt file of inputs and targets")
    source("--images", type=Path, help="a folder with one folder of images per class")
    source("--dataset", help="a Hugging Face data set, by name or folder")
    flag, positive = parser.add_argument, number(int, 1)
    flag("--split", help="of --dataset; if not given, validation or else the first")
    flag("--batch_size", type=positive, default=1024, help="examples in the fixed batch")
    flag("--mini_batch_size", type=positive, default=512, help="most examples at once; lowered to fit memory")
    flag("--rollouts", type=number(int, 1, 2**32), nargs="+", default=ROLLOUTS, help="the values of N")
    flag(
        "--estimators",
        type=str.lower,
        nargs="+",
        choices=STORED_NAMES,
        default=list(LABELS),
        help="to compare",
    )
    flag("--method", choices=["exact", "sample"], default="exact", help="closed form, or drawn gradients")
    flag("--samples", type=number(int, 4), default=64, help="gradients per point, for --method sample")
    flag("--device", type=device, default="cuda" if torch.cuda.is_available() else "cpu", help="to run on")
    flag("--seed", type=number(int, 0, 2**63 - 1), default=0, help="for the batch, the training and the draws")
    flag("--output", type=Path, default="snr.json", help="the points; settings and caches go beside it")
    flag("--figure", type=Path, help="the picture; if not given, the JSON file's name with .png")
    flag("--plot", type=Path, metavar="JSON", help="only plot this file")
    args = parser.parse_args(argv)
    if bool(args.model or args.checkpoint) != bool(args.cached_batch or args.images or args.dataset):
        parser.error("--model or --checkpoint goes with one of --cached_batch, --images and --dataset")
    if args.output.suffix != ".json":  # the names of the settings and the picture replace this suffix
        parser.error(f"--output must end in .json, not be {args.output}")
    points = args.plot or args.output
    args.figure = args.figure or points.parent / f"{points.stem}.png"
    if args.figure.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        parser.error(f"--figure must end in .png, .pdf, .svg or .jpg, not be {args.figure}")
    args.estimators = list(dict.fromkeys(STORED_NAMES[name] for name in args.estimators))
    args.rollouts = sorted(set(args.rollouts))
    return args


def load(args: Namespace) -> tuple[nn.Module, images.ImageBatch, dict[str, Any]]:
    """The policy, the batch, and the settings that decide whether earlier points still hold."""
    settings = {"method": args.method, "seed": args.seed}
    if args.method == "sample":
        settings["samples"] = args.samples
    if not (args.model or args.checkpoint):
        model, batch = policies.digits_policy(args.batch_size, seed=args.seed)
        return model, batch, settings | {"model": "digits", "batch_size": len(batch[1])}

    model, classes = policies.hub_policy(args.model) if args.model else policies.checkpoint_policy(args.checkpoint)
    size, cache = args.batch_size, args.output.parent
    if args.cached_batch:
        batch = images.cached_batch(args.cached_batch, size)
    elif args.images:
        batch = images.folder_batch(args.images, size, seed=args.seed, classes=classes, cache=cache)
    else:
        batch = images.dataset_batch(args.dataset, size, split=args.split, seed=args.seed, cache=cache)
    if args.model and not args.cached_batch and (own := policies.hub_normalisation(args.model)):
        batch = images.renormalised(batch, *own)
    low, high = batch[1].aminmax()
    if low < 0 or high >= classes:
        raise curv.CurvError(f"the labels run from {low} to {high}, but the model has {classes} classes")
    contents = {"model": _digest(model.state_dict().values()), "batch": _digest(batch)}
    return model, batch, settings | contents | {"batch_size": len(batch[1])}


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


@torch.no_grad()
def accuracy(model: nn.Module, batch: images.ImageBatch, args: Namespace) -> float:
    """The batch's accuracy. It is printed as the only sign that the labels are not in the model's order."""
    try:
        outputs = [model(x.to(args.device)) for x in batch[0].split(min(args.mini_batch_size, 32))]
    except (RuntimeError, ValueError) as error:
        raise curv.CurvError(f"the model fails on inputs of shape {tuple(batch[0].shape)}: {error}") from error
    guesses = torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs])
    return (guesses.cpu() == batch[1]).float().mean().item()


def sweep(model: nn.Module, batch: images.ImageBatch, results: SweepFile, args: Namespace) -> int:
    """Compute and save the points that `results` lacks; return how many failed."""
    missing = [(name, n) for name in args.estimators for n in args.rollouts if not results.has(name, n)]
    if done := len(args.estimators) * len(args.rollouts) - len(missing):
        print(f"resuming: {done} points are in {results.path} already")
    options = {key: getattr(args, key) for key in ("method", "samples", "mini_batch_size", "seed")}
    together: dict[str, Any] = {}
    if args.method == "exact" and len(missing) > 1:  # one pass over the batch serves every point
        names, counts = (list(dict.fromkeys(column)) for column in zip(*missing, strict=True))
        try:
            together = curv.rollout_snr(model, batch, names, counts, **options)
        except Exception as error:
            print(f"the points failed together, so each is tried alone: {error}", file=sys.stderr)
    failures = 0
    for name, n in tqdm(missing, "points", leave=False, disable=None):
        point: Point = None
        try:
            point = (together or curv.rollout_snr(model, batch, name, n, **options))[name][n]
        except Exception as error:  # keep going, so that one failure does not lose the other points
            tqdm.write(f"{LABELS[name]} at N = {n} failed: {type(error).__name__}: {error}", file=sys.stderr)
            failures += 1
        results.save(name, n, point)
        if point is not None:
            interval = f"  (95%: {point['low']:.4g} to {point['high']:.4g})" if "low" in point else ""
            tqdm.write(f"{LABELS[name]:<6}N = {n:<9}SNR {point['snr']:.4g}{interval}")
    return failures


@one_line_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.plot:
        plot(read_points(args.plot), args.figure)
        print(f"wrote {args.figure}")
        return
    with sole_writer(args.output, "--output"):
        model, batch, settings = load(args)
        print(f"{len(batch[1])} examples, accuracy {accuracy(model.to(args.device), batch, args):.1%}")
        results = SweepFile(args.output, settings)
        failures = sweep(model, batch, results, args)
    print(f"wrote {args.output}")
    plot(results.points, args.figure)
    print(f"wrote {args.figure}")
    if failures:
        raise curv.CurvError(f"{failures} of the points failed and are null; run again to retry them")


if __name__ == "__main__":
    main()
