"""Gradient norms before and after DistributedDataParallel averages them."""

# DDP rejects a hook with string annotations, so this module must not postpone them.
import math
import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from curv._errors import CurvError, InputError
from curv._rows.norms import sq_norm
from curv._torch import averages_over_all_ranks, compiled_inner


class DDPGradientStatsHook:
    """Measures the two squared gradient norms that `GradientNoiseScale.update` takes.

    The small batch is one rank's (all of its micro-batches, under `no_sync()`), and the large one is all
    ranks' together. The gradients are those of plain DDP. The calls are those of k-diffusion.

    >>> hook = DDPGradientStatsHook(ddp_model)  # doctest: +SKIP
    >>> loss(ddp_model(x), y).backward()  # doctest: +SKIP
    >>> scale.update(*hook.get_stats(), len(x), len(x) * world_size)  # doctest: +SKIP
    """

    def __init__(self, ddp_model: torch.nn.Module) -> None:
        ddp_model = compiled_inner(ddp_model)
        if not isinstance(ddp_model, DistributedDataParallel):
            raise InputError(
                f"DDPGradientStatsHook needs a DistributedDataParallel, not a {type(ddp_model).__name__}. "
                "curv.Monitor works without one."
            )
        # DDP owns this hook through C++, where no cycle is collected.
        self._ddp: Any = weakref.proxy(ddp_model)
        self._group = ddp_model.process_group
        self._divisor: Tensor | int = self._group.size()
        self._small: dict[int, Tensor] = {}  # by bucket
        self._large: dict[int, Tensor] = {}
        self._over_ranks: Future | None = None
        self._averaged: set[Tensor] = set()  # parameters whose .grad was last written by an all-reduce
        self._carried_over: Tensor | bool = False
        self._had_batch = False
        try:
            ddp_model.register_comm_hook(self, DDPGradientStatsHook._reduce)
        except RuntimeError as error:
            raise CurvError(f"DDP takes one communication hook only; curv.Monitor needs none. ({error})") from error
        # On the nodes that write `.grad`, which DDP keeps alive and `autograd.grad` does not run.
        with torch.enable_grad():
            for parameter in ddp_model.parameters():
                if parameter.requires_grad:
                    node = torch.autograd.graph.get_gradient_edge(parameter).node
                    node.register_prehook(partial(self._before_accumulation, parameter))

    def get_stats(self) -> tuple[float, float]:
        """`(sq_norm_small_batch, sq_norm_large_batch)` of the last update, which is then forgotten.

        They are equal on all ranks, and any rank may ask alone. Both are NaN if there has been no update
        since the last call, or if a rank had run out of data under `join()`.
        """
        pending, self._over_ranks = self._over_ranks, None
        if pending is None:
            return math.nan, math.nan
        small, carried_over, with_batch = pending.wait()[0].tolist()
        if carried_over:
            raise CurvError(
                "Gradients were accumulated on top of ones that DDP had already averaged, so no rank holds "
                "its own. Run every micro-batch but the last under no_sync(), and zero_grad() after a step."
            )
        if with_batch < self._group.size():
            return math.nan, math.nan
        return small / with_batch, math.fsum(float(value) for value in self._large.values())

    def _before_accumulation(self, parameter: Tensor, gradients: object) -> None:
        # A rank whose data ends under `no_sync()` adds nothing to the update.
        self._had_batch = self._ddp.require_forward_param_sync
        if parameter in self._averaged and parameter.grad is not None:
            self._carried_over = (sq_norm(parameter.grad) != 0) | self._carried_over
        self._averaged.discard(parameter)

    def _reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        index, buffer = bucket.index(), bucket.buffer()
        if index == 0:
            self._small, self._large = {}, {}
            self._divisor = self._ranks_in_average(buffer.device)
        self._small[index] = sq_norm(buffer)
        self._averaged.update(bucket.parameters())
        reduced = self._sum(buffer.div_(self._divisor))  # divide first: the sum can overflow in fp16
        if bucket.is_last():
            small = torch.stack(list(self._small.values())).sum()
            flags = [torch.as_tensor(flag).to(small) for flag in (self._carried_over, self._had_batch)]
            self._over_ranks = self._sum(torch.stack([small, *flags]))
            self._carried_over = self._had_batch = False

        def measure(future: Future) -> Tensor:
            averaged = future.value()[0]
            self._large[index] = sq_norm(averaged)
            return averaged

        return reduced.then(measure)

    def _ranks_in_average(self, device: torch.device) -> Tensor | int:
        """What plain DDP would divide this update's gradients by."""
        if averages_over_all_ranks(self._ddp):
            return self._group.size()
        return self._sum(torch.tensor(float(self._had_batch), device=device)).wait()[0]

    def _sum(self, tensor: Tensor) -> Future:
        return dist.all_reduce(tensor, group=self._group, async_op=True).get_future()
