"""Calls `tune` with the settings of a Hugging Face `Trainer`."""

import copy
import math
from collections.abc import Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from curv._budget import Deadline
from curv._errors import InputError
from curv._tune.entry import tune
from curv._tune.rate_search import SHORTEST_BRANCH
from curv._tune.result import Tuning
from curv._tune.schedule import Multiplier, can_be_read, read_scheduler


def tune_trainer(trainer: Any, options: dict[str, Any]) -> Tuning:
    if not hasattr(trainer, "get_train_dataloader"):
        raise InputError(
            f"Pass a Hugging Face `Trainer`, not a {type(trainer).__name__}. For a model, use `curv.tune`."
        )
    args, model = trainer.args, trainer.model
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError("DeepSpeed and FSDP shard the state that branches must copy. Tune without them.")
    prepared = trainer.get_train_dataloader()
    # accelerate's own loader waits for the other ranks, which are on other branches.
    shuffle = not isinstance(prepared.dataset, IterableDataset)
    loader = DataLoader(prepared.dataset, args.train_batch_size, shuffle, collate_fn=prepared.collate_fn)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.train()
        stack.callback(setattr, trainer, "optimizer", trainer.optimizer)
        total = _total_steps(trainer, prepared)
        remaining = max(total - trainer.state.global_step, 0) or total  # a finished run is taken to start again
        defaults = {
            "optimizer": trainer.optimizer or trainer.create_optimizer(),
            "training_step": partial(_loss, trainer),
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "horizon": max(remaining, options.get("steps") or SHORTEST_BRANCH),
            "schedule": _schedule(trainer, total, remaining),
            "clip": args.max_grad_norm,
        }
        stack.enter_context(trainer.accelerator.autocast())
        return tune(model, loader, **(defaults | options))


def _total_steps(trainer: Any, loader: Any) -> int:
    args, total = trainer.args, trainer.args.max_steps
    if total <= 0 and isinstance(loader.dataset, Sized):
        total = math.ceil(args.num_train_epochs * math.ceil(len(loader) / args.gradient_accumulation_steps))
    return total


def _schedule(trainer: Any, total: int, remaining: int) -> Multiplier | None:
    """The multiplier over the `remaining` steps. None if the rate depends on a metric."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # accelerate wraps it
    if scheduler is None or trainer.state.global_step >= total:
        fresh = copy.copy(trainer)  # `create_scheduler` sets attributes
        fresh.lr_scheduler = None
        scheduler = fresh.create_scheduler(total, torch.optim.SGD([torch.zeros(())], trainer.args.learning_rate))
    return read_scheduler(scheduler, remaining, trainer.model, Deadline(None)) if can_be_read(scheduler) else None


def _loss(trainer: Any, batch: Any) -> Tensor:
    counted = {}
    if trainer.compute_loss_func is not None and "labels" in batch:
        counted["num_items_in_batch"] = batch["labels"].ne(-100).sum()
    return trainer.compute_loss(trainer.model, dict(batch), **counted)
