"""The noise scale, from the gradient's norm after a step's first micro-batch and after its last."""

from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from curv import _torch
from curv._logs.tags import estimate_tags
from curv._record.backward import call_site
from curv._record.log_file import rank_and_count
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.step import RecordedStep
from curv._record.tensors import norms, real_values
from curv._record.transfers import Number
from curv._stats.estimate import ratio_estimate
from curv._stats.noise_scale import two_batch

_WINDOW, _FEWEST = 24, 8  # detailed steps
_PRODUCTS = "AddmmBackward0", "MmBackward0"
_BATCH_FIRST = "ConvolutionBackward", "ScaledDotProduct"


class _PassReading(NamedTuple):
    kind: Hashable  # equal for passes that draw from the same distribution, as far as the graph shows
    site: Hashable
    examples: int | None
    ranks: int  # over which the gradient has been averaged
    norm: Number  # of the gradient so far


class MicroBatchReader(Reader):
    """Estimates the noise scale under gradient accumulation.

    All of a step's passes must run the same graph from the same line, which excludes a GAN's real and fake passes.
    """

    subject = "the noise scale"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._step: RecordedStep | None = None
        self._batches: list[_PassReading] = []
        self._wanted = True  # until a detailed step has had only one pass
        self._window: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._size: Hashable = None

    def after_backward(self, step: RecordedStep) -> None:
        if self._step is not step or len(step.passes) == 1:
            self._step, self._batches = step, []
        trained = self.context.trained
        if not self._wanted or trained.is_sharded or len(self._batches) != len(step.passes) - 1:
            return
        backward = step.passes[-1].backward
        gradients = [real_values(each.grad) for each in trained.parameters() if each.is_leaf and each.grad is not None]
        if gradients and backward.runs and (ranks := self._averaged_ranks()):
            nodes = backward.graph.nodes
            examples = _examples(nodes)
            kinds = [type(node) for node in nodes]
            kind = kinds, backward.leaf_ids, examples or [_shape(node) for node in nodes]
            norm = self.context.transfers.number(norms(gradients).norm())
            self._batches.append(_PassReading(kind, call_site(), examples, ranks, norm))  # type: ignore[arg-type]

    def after_update(self, step: RecordedStep) -> Tags | None:
        batches, is_read = self._batches, self._step is step
        self._step, self._batches, self._wanted = None, [], len(step.passes) > 1
        if not (is_read and step.is_taken and step.is_plain_sum and len(batches) == len(step.passes) > 1):
            return None
        first, last = batches[0], batches[-1]
        # Under DDP, the passes inside `no_sync()` often call `backward()` from another line.
        if any(each.kind != first.kind or (each.site != first.site and each.ranks == first.ranks) for each in batches):
            return None
        return partial(self._tags, step, first._replace(kind=None, site=None), last.norm, len(batches) * last.ranks)

    def _averaged_ranks(self) -> int:
        """Over how many ranks the last pass has averaged the gradient. Zero if that is unknown."""
        if rank_and_count(self.context.settings)[1] == 1:
            return 1
        replicas = [reference() for reference in self.context.trained.description.replicas]
        if len(replicas) != 1 or replicas[0] is None or not _torch.needs_every_rank(replicas[0]):
            return 0
        return replicas[0].process_group.size() if replicas[0].require_forward_param_sync else 1

    def _tags(self, step: RecordedStep, first: _PassReading, norm: Number, units: int) -> dict[str, float]:
        """`units` is the number of micro-batches on all ranks."""
        if float(step.passes[0].carried) or not all(float(each.carried) for each in step.passes[1:]):
            return {}
        small, large = len(step.passes) * float(first.norm) / step.scale, float(norm) / step.scale
        sq_norm, variance = two_batch(small * small, large * large, first.ranks / units, 1)
        if abs(sq_norm) + abs(variance) < float("inf"):
            if self._size != (size := (units, first.examples)):
                self._window.clear()
            self._size = size
            self._window.append((sq_norm, variance))
        if (count := len(self._window)) < _FEWEST:
            return {}
        sq_norms, variances = zip(*self._window, strict=True)
        options = {"covariance_scale": (count / (count - 1)) ** 2, "quantile": _student(count - 1)}
        found = ratio_estimate(sum(variances), sum(sq_norms), variances, sq_norms, **options)
        tags = estimate_tags("total/noise_ratio", found)
        if first.examples:
            batch = tags["train/batch_size"] = units * first.examples
            tags |= {tag: value * batch for tag, value in estimate_tags("total/noise_scale", found).items()}
        return tags


def _student(degrees: int) -> float:
    """Student's 97.5% quantile, within 0.3% from 7 degrees on. SciPy must not be loaded into the script."""
    return 1.959964 + 2.372272 / degrees + 2.822499 / degrees**2 + 2.555850 / degrees**3


def _shape(node: Any) -> tuple[int, ...] | None:
    """Of the node's output, if it is a matrix product, a convolution or attention."""
    kind = type(node).__name__
    return _torch.shape_of(node) if kind in _PRODUCTS or kind.startswith(_BATCH_FIRST) else None


def _examples(nodes: Sequence[Any]) -> int | None:
    """The micro-batch's size, or None if the shapes are ambiguous: a matrix product's rows may be tokens."""
    kinds = [type(node).__name__ for node in nodes]
    rows = {_torch.shape_of(node)[0] for node, kind in zip(nodes, kinds, strict=True) if kind in _PRODUCTS}
    firsts = [_torch.shape_of(node) for node, kind in zip(nodes, kinds, strict=True) if kind.startswith(_BATCH_FIRST)]
    if firsts:
        sizes = {shape[0] for shape in firsts}
    else:  # rows are examples if no tensor has a further axis, of time or of space
        is_flat = all("Backward" not in kind or _is_flat(node) for node, kind in zip(nodes, kinds, strict=True))
        sizes = rows if is_flat else set()
    size = sizes.pop() if len(sizes) == 1 else 0
    return size if size and not any(count % size for count in rows) else None


def _is_flat(node: Any) -> bool:
    # A compiled graph hides its shapes.
    return not type(node).__name__.startswith("Compiled") and len(_torch.shape_of(node)) <= 2
