"""The optimizer updates half-precision weights directly, and its updates are too small to change them.

bfloat16 has 8 significant bits, so an update under about 1/256 of a weight is rounded away, at every step. Embeddings
and the weights of norm layers, which are near 1, are the first to stop learning.

It is found when, after 40 steps and any warm-up, 40% of a layer's larger weights are exactly as they began. Under an
optimizer that is not torch's own, which may round at random, it takes 90%.

    model.to(torch.bfloat16)                     # bad
    with torch.autocast("cuda", torch.bfloat16):  # good: the weights stay in float32
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layer_figures import listed
from curv._checks.loss_form import NO_GRAPH
from curv._logs.history import History
from curv._logs.model_tags import ROUNDED
from curv._stats.estimate import rounded

_FEWEST_STEPS, _FEWEST_WEIGHTS = 40, 16
_UNCHANGED, _UNCHANGED_UNDER_OTHERS = 0.4, 0.9  # other optimizers than torch's may round at random, and so lose nothing
_PRECISION = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # the largest rounding error, relative to the number


def check(history: History) -> Answer:
    if (found := history.details.get(ROUNDED)) is None:
        return NO_GRAPH
    if not found["layers"]:
        return None
    if found["step"] < _FEWEST_STEPS:
        return NotChecked(f"it needs {_FEWEST_STEPS} steps")
    least = _UNCHANGED if found["is_stock_optimizer"] else _UNCHANGED_UNDER_OTHERS
    counted = [each for each in found["layers"] if each["counted"] >= _FEWEST_WEIGHTS]
    stuck = [each for each in counted if each["unchanged"] >= least * each["counted"]]
    if not stuck:
        return None
    rate = ""
    if "train/learning_rate" in history:
        steps, rates = history["train/learning_rate"]
        if (rates := rates[steps <= found["step"]]).size > 1 and rates[-1] > rates[:-1].max():
            return NotChecked("updates are rounded away so far, but the rate is still warming up")
        rate = f", and the rate is at most {rounded(rates.max(initial=0))}"
    worst = max(stuck, key=lambda each: each["counted"])
    others = list(dict.fromkeys(each["layer"] for each in stuck if each["layer"] != worst["layer"]))
    return Finding(
        f"The updates of `{worst['layer']}` are rounded away in {worst['dtype']}",
        f"After {found['step']:,} steps, {worst['unchanged'] / worst['counted']:.0%} of its larger weights are "
        f"exactly as they began, though they got gradients. One of size {rounded(worst['size'])} can lose "
        f"an update of up to {rounded(worst['size'] * _PRECISION[worst['dtype']])}{rate}."
        + (f" The same holds for {listed(others)}." if others else ""),
        "Keep the weights in float32 and compute under autocast, or use an optimizer with master weights or "
        "stochastic rounding.",
        0,
        worst["layer"],
    )
