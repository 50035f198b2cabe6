"""A layer in the optimizer gets a gradient of exactly zero, or none, from some step to the end.

It has stopped learning, and so have the layers before it that have no other way to the loss. A head or pooler
at the model's end that is never used is no fault.

    states = torch.tensor([state.tolist() for state in states])   # bad
    states = torch.stack(states)                                  # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layer_figures import FEWEST_RECORDS, TOO_SHORT, layer_table
from curv._logs.history import History
from curv._logs.model_tags import LOSS_FORM
from curv._logs.tags import SHARD

_HEAD_LAYERS = 2


def check(history: History) -> Answer:
    if history.by_prefix(f"{SHARD}grad_share"):
        return NotChecked("each rank holds only a part of a layer's gradient")
    shares = layer_table(history, "grad_share")
    if len(shares.steps) < FEWEST_RECORDS:
        return TOO_SHORT
    if "train/loss" in history:  # a loss of zero, as a satisfied margin gives, has no gradient
        steps, losses = history["train/loss"]
        kept = ~np.isin(shares.steps, steps[losses == 0])
        shares = shares._replace(steps=shares.steps[kept], values=shares.values[kept])
    silent_since = np.logical_and.accumulate(shares.values[::-1] == 0)[::-1]
    silent = [
        int(column)
        for column in np.flatnonzero(silent_since.sum(0) >= FEWEST_RECORDS)
        if _is_idle(history, shares.layers[column], shares.steps[-FEWEST_RECORDS])
    ]
    form = history.details.get(LOSS_FORM, {})
    is_cut = form.get("has_constant_term") or form.get("flat")
    if not silent or (silent_since[0, silent].all() and not is_cut and _are_spare(shares.layers, silent)):
        return None
    column = silent[-1]  # a blocked gradient is also zero in all earlier layers, so name the last
    layer, step = shares.layers[column], int(shares.steps[np.argmax(silent_since[:, column])])
    others = len(silent) - 1
    before = f" The same holds for {others} layer{'s' * (others > 1)} before it." if others else ""
    evidence, advice = (
        "Its gradient is exactly zero",
        "Look just after it for units that are all dead, or a factor of 0.",
    )
    if not form or layer in form["unreached"]:
        evidence = "It is outside the loss's graph" if form else evidence
        advice = "Look just after it for a detach(), .data, a new tensor or a no_grad(). If it is unused, freeze it."
    if not silent_since[0, column]:
        advice = "It had one before. If the script changed nothing there, the units after it have died: lower the rate."
    elif flat := form.get("flat"):
        advice = f"The graph has a {flat[0].lower()}(), whose derivative is zero: pass the gradient around it. {advice}"
    elif form.get("has_constant_term"):
        advice += " A constant is added to the loss: check for a term that went through item() or detach()."
    if len(silent) == len(shares.layers):
        advice = f"No layer gets one: check that the optimizer holds the model that computes the loss. {advice}"
    return Finding(
        f"Layer `{layer}` gets no gradient",
        f"{evidence} in every record from step {step:,} on.{before}",
        advice,
        step,
        layer,
    )


def _are_spare(layers: list[str], silent: list[int]) -> bool:
    """Whether they look like an unused head: few, after layers that train, and at the end of their module."""
    later = [layers[column] for column in range(silent[0], len(layers)) if column not in silent]
    module = layers[silent[0]].rpartition(".")[0]
    is_last = not any(layer.startswith(f"{module}." if module else "") for layer in later)
    return silent[0] > 0 and max(len(silent), len(later)) <= _HEAD_LAYERS and is_last


def _is_idle(history: History, layer: str, since: int) -> bool:
    """Whether the layer's weights stayed still. A head or an expert may train only on steps that were not recorded."""
    if (scales := history.get(f"{layer}/weight_scale")) is None:
        # A module with only a bias and with child layers, like some Transformers heads, may never use that bias.
        return not any(tag.startswith(f"{layer}.") for tag in history)
    changes = np.diff(np.nan_to_num(scales.values[scales.steps >= since]))
    updates = history.get(f"{layer}/update_ratio")
    has_decay = updates is not None and updates.values[updates.steps >= since].any()
    return not (changes > 1e-4 * scales.values[-1] if has_decay else np.abs(changes) > 0).any()
