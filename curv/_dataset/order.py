"""Replaces a DataLoader that shuffles by one that reads the same dataset in order."""

import copy
from itertools import chain, pairwise
from statistics import median_high
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler, default_collate
from tqdm import tqdm

from curv._dataset.order_checks import UNTRACEABLE, CheckedCollate, OrderedData
from curv._distributed import Ranks
from curv._errors import InputError
from curv._state.random_state import GENERATORS, draws_undone

_LOADER_OPTIONS = "num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"


def in_dataset_order(data: Any, ranks: Ranks, name: str = "data") -> OrderedData:
    """Returns `data`, or a loader of the same examples in the order of their dataset. Raises if it cannot.

    If the ranks' samplers share one dataset out, each rank gets one run of it, so that rank order is dataset order.
    """
    loader = data.iterable if isinstance(data, tqdm) else data
    with ranks.together():
        indices, batch_size = _drawn(loader)
    shards = ranks.gather(indices and (len(loader.dataset), indices))
    with ranks.together():
        if not indices:
            return OrderedData(data, name)
        size, own = len(loader.dataset), set(indices)
        is_shared = ranks.count > 1 and len(own) < size and all(shard and shard[0] == size for shard in shards)
        if is_shared and (
            isinstance(loader.sampler, DistributedSampler)
            or set(chain.from_iterable(shard[1] for shard in shards if shard)) == set(range(size))
        ):
            wanted = list(range(size * ranks.index // ranks.count, size * (ranks.index + 1) // ranks.count))
        elif own == set(range(size)):
            wanted = list(range(size))
        elif all(first < second for first, second in pairwise(indices)):
            wanted = indices
        else:
            raise InputError(
                f"`{name}` draws {len(own):,} of its dataset's {size:,} examples out of order, {UNTRACEABLE}. "
                "Pass a DataLoader over the dataset, or over a `Subset` of it."
            )
        if type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None:
            options = {option: getattr(loader, option) for option in _LOADER_OPTIONS}
            if loader.collate_fn is not default_collate:
                options["collate_fn"] = CheckedCollate(loader.collate_fn, name)
            rebuilt = DataLoader(loader.dataset, batch_sampler=_batches(wanted, batch_size), **options)
            return OrderedData(rebuilt, name, len(wanted))
        if wanted != indices:
            raise InputError(
                f"`{name}` does not read its dataset in order, and this {type(loader).__name__} cannot be rebuilt to. "
                "Pass a plain DataLoader with a `batch_size`."
            )
        return OrderedData(data, name)


def _drawn(loader: Any) -> tuple[list[int] | None, int]:
    """Returns the indices of one epoch, and the usual batch size. None for data that has no numbered examples."""
    if not all(hasattr(loader, each) for each in ("dataset", "sampler", "batch_sampler")):
        return None, 0
    if isinstance(loader.dataset, IterableDataset):
        return None, 0
    batches = _copied(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    with draws_undone(torch.device("cpu")):
        if type(batches) is BatchSampler:  # from its sampler, since `drop_last` would leave examples out
            drawn, batch_size = list(batches.sampler), batches.batch_size
        else:
            groups = [list(group) if hasattr(group, "__len__") else [group] for group in batches]
            drawn, batch_size = list(chain.from_iterable(groups)), median_high(map(len, groups or [[]]))
    if all(hasattr(index, "__index__") for index in drawn):
        return list(map(int, drawn)), batch_size
    return None, 0  # keys, which give no order


def _copied(sampler: Any) -> Any:
    """A copy with its own generators and inner samplers, so that reading it leaves the user's next epoch as it was."""
    if not hasattr(sampler, "__dict__"):  # a list or an iterator
        return sampler
    twin = copy.copy(sampler)
    for name, value in vars(sampler).items():
        if isinstance(value, GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
        elif isinstance(value, Sampler):
            vars(twin)[name] = _copied(value)
    return twin


def _batches(indices: list[int], size: int) -> list[list[int]]:
    """Cuts `indices` into batches. A last example joins the batch before it, as `squeeze()` would drop its axis."""
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    if len(batches) > 1 and len(batches[-1]) == 1 < size:
        batches[-2:] = [batches[-2] + batches[-1]]
    return batches
