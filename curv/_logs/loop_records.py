"""What `curv run` logs about the training loop itself. These tags hold JSON, and are found in `History.details`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# One record for each detailed step, in `History.details_by_step`.
CALLS = "curv/calls"  # a list of `Call`
MICRO_BATCHES = "curv/micro_batches"  # `MicroBatches`
EVAL_MODE = "curv/eval_mode"  # `EvalMode`
WEIGHT_SUMS = "curv/weight_sums"  # with several ranks: a few sums of weights, by parameter
INPUT_SUMS = "curv/input_sums"  # with several ranks: a checksum of each input of the step's last pass
# One record for the run.
EVALUATIONS = "curv/evaluations"  # `Evaluations`
SCHEDULERS = "curv/schedulers"  # a list of `Scheduler`
REPLICA = "curv/replica"  # `Replica`
EPOCHS = "curv/epochs"  # {"count": the passes over a DataLoader that training has begun, "steps": in the last one}


class Call(NamedTuple):
    """A call that reads or changes the gradients: "backward", "clip", "zero_grad", "unscale" or "step".

    A step's record has the calls since the last update. A size that was not read is NaN.
    """

    name: str
    source: str | None = None
    norm_before: float = math.nan  # of the gradient, with any loss scale in it
    norm_after: float = math.nan
    largest_before: float = math.nan  # its largest absolute value, on the first steps only
    largest_after: float = math.nan
    # backward
    site: int = 0  # equal for the passes of a step that have the same call stack
    is_shared: bool = False  # it also gave gradients to another optimizer
    is_for_other: bool = False  # it only passed through this model, to train another one, and that one has stepped
    kept_layers: list[str] = []  # noqa: RUF012  the first few whose gradient was left from the last update
    keeps_all: bool = False  # that holds for every layer that has a gradient
    lost_layers: list[str] = []  # noqa: RUF012  the first few that had a gradient after it, and none at the update
    # clip
    limit: float = math.nan
    is_empty: bool = False  # it was given no parameters
    is_for_part: bool = False  # the step's later passes gave gradients only to other parameters
    # unscale
    scale: float = 1.0
    # step
    is_replaced: bool = False  # the script gave the optimizer other gradients than the last pass left


class MicroBatches(NamedTuple):
    """The passes of a step, if they all come from one line and end in the same kind of sum or mean."""

    source: str | None
    weights: list[float]  # of one element of each pass's loss; empty if the graph does not show them
    counts: list[float]  # of those elements; empty for a plain sum, in which a mask may hide some


class EvalMode(NamedTuple):
    """The dropout and BatchNorm layers that were in eval mode at a step, together with trained layers around them."""

    source: str | None = None  # the line of the `eval()` if it came during the run, or else of `backward()`
    dropouts: int = 0
    norms: int = 0
    layer: str | None = None  # the first of them
    is_whole: bool = False  # every trained layer was in eval mode
    is_untrained: bool = False  # the first of those BatchNorm layers has never had a batch in train mode


class Evaluation(NamedTuple):
    """Batches that went through the model in train mode before step `step`, and were not trained on."""

    step: int
    layer: str
    is_norm: bool  # whether `layer` is a BatchNorm, or else a dropout
    batches: int  # 0 if they were not counted
    source: str | None = None


class Evaluations(NamedTuple):
    """What was seen of a model with dropout or BatchNorm outside its training steps."""

    counted: list[Evaluation]  # the first few that a count of a layer's batches showed
    observed: list[Evaluation]  # the first few that a DataLoader or, under `curv check`, a hook showed
    has_counter: bool  # whether that layer has the same number of batches in most steps
    has_hook: bool  # whether a hook sees every call of the model
    has_proper: bool  # whether an evaluation in eval mode was seen


class Scheduler(NamedTuple):
    """A learning-rate scheduler, as it was at step `step`."""

    name: str
    created: str | None  # the line of the user's code
    stepped: str | None  # the line of its first `step()`
    step: int
    last_epoch: int  # how often it has been stepped
    length: int | None  # the number of its steps that it was made for
    base_rate: float | None  # the highest rate that it started from or warms up to
    is_own: bool  # False if it changes the rate of another optimizer, which takes no steps
    is_given_metric: bool  # its `step()` gets a number that goes up and down, and takes that for the epoch
    is_final: bool  # this is its state at the end of the run
    first_epoch: int = 0  # `last_epoch` at the run's first step, which a resumed run has from its checkpoint


class Replica(NamedTuple):
    """How one rank's model relates to the other ranks'."""

    wrapper: str  # "DDP" or "FSDP" if that spans all ranks, "" without any, and "other" for the rest
    layout: int  # a checksum of the parameters' names and shapes
    outside: list[str]  # the first few trained parameters that DDP does not average


def to_json(record: Any) -> Any:
    """A record as a dict, without the fields that have their default."""
    if isinstance(record, list):
        return [to_json(each) for each in record]
    if not hasattr(record, "_fields"):
        return record
    defaults = record._field_defaults
    given = ((key, value) for key, value in record._asdict().items() if key not in defaults or value != defaults[key])
    return {key: to_json(value) for key, value in given if value == value}


def calls_by_step(records: Mapping[int, Any]) -> dict[int, list[Call]]:
    """JSON stores an infinite size as null, which becomes NaN here."""
    return {
        step: [Call(**{key: value for key, value in call.items() if value is not None}) for call in calls]
        for step, calls in records.items()
    }


def evaluations_of(record: Mapping[str, Any]) -> Evaluations:
    lists = {key: [Evaluation(**each) for each in record[key]] for key in ("counted", "observed")}
    return Evaluations(**{**record, **lists})
