"""Parameters get gradients, but no optimizer holds them, so they never change.

The rest of the model trains around layers that stay random, and the loss falls enough to hide it. This happens to
layers in a plain list, and to those that were added, replaced or unfrozen after the optimizer was made. Trained weights
that are left out of the optimizer count as frozen on purpose.

    self.blocks = [Block() for _ in range(4)]                # bad
    self.blocks = nn.ModuleList(Block() for _ in range(4))   # good
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layer_figures import FEWEST_RECORDS, listed
from curv._logs.history import History
from curv._logs.model_tags import UNTRAINED


def check(history: History) -> Answer:
    if (found := history.details.get(UNTRAINED)) is None:
        return NotChecked("it cannot tell with updates by hand, master weights or sharding")
    layers = found["layers"]
    if not layers:
        return None
    if len(found["steps"]) < FEWEST_RECORDS:
        return NotChecked(f"it needs the graph from {FEWEST_RECORDS} steps")
    if found["unused"]:
        why = f" The optimizer holds {found['unused']:,} other tensors, which are no longer part of the model."
        advice = "Make the optimizer after the model's layers have been replaced, copied or moved."
    elif found["is_late"] and found["is_registered"]:
        why, advice = " They were frozen or unused at first.", "Add them with optimizer.add_param_group()."
    elif not found["is_initial"]:
        return None
    elif found["is_registered"]:
        why = " They still have their initial values."
        advice = "Give them to the optimizer, after all layers are made. If they are meant to stay, freeze them."
    else:
        why = " They still have their initial values, and model.parameters() does not list them."
        advice = (
            "Keep layers in an nn.ModuleList or nn.ModuleDict and tensors in an nn.Parameter, make them in __init__, "
            "and give the optimizer every module's parameters. If they are meant to stay, freeze them."
        )
    return Finding(
        f"Layer `{layers[0]}` is not in the optimizer",
        f"{found['size']:,} weights of {listed(layers)} get gradients, but no optimizer holds them and "
        f"they never change.{why}",
        advice,
        found["steps"][0],
        layers[0],
        source=found["source"],
        is_certain=bool(found["unused"]) or not found["is_registered"],
    )
