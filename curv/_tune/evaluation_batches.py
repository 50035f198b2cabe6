"""Chooses the examples on which branches are judged."""

from curv._budget import Deadline
from curv._tune.batch_cache import BatchCache, joined, regrouped
from curv._workload import Batch

BATCHES = 16  # their spread gives the standard error


def evaluation_batches(
    cache: BatchCache, held_out: BatchCache | None, size: int, examples: int, largest_pass: int, deadline: Deadline
) -> list[Batch]:
    """From `held_out`, or else from `cache`. All sizes use the same ones, since a loss may depend on the batching."""
    if held_out:
        held_out.can_split = cache.can_split
        held_out.read_ahead(examples)
    chosen = held_out.first_examples(examples) if held_out else cache.hold_out(examples, size)
    examples = sum(batch.size for batch in chosen)
    each = min(max(min(size, examples // 8), examples // BATCHES, 2), 8 * size, largest_pass)
    groups = regrouped(iter(chosen), each, cache.can_split)
    batches = [batch for group in groups for batch in joined(group, largest_pass, deadline)]
    return [batch for batch in batches if batch.size > 1] if each > 1 and len(batches) < examples / 2 else batches
