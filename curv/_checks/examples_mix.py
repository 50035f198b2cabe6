"""The model's output for one example depends on the other examples in its batch.

The model then misses the context that it was meant to use, and its predictions change with the batch. The usual causes
are a missing `batch_first=True`, a `view` where a `transpose` was meant, and a softmax or a mean over the wrong axis.
BatchNorm, a loss that compares examples, and a graph network's messages are no finding.

    nn.TransformerEncoderLayer(32, 4)                     # bad, for inputs of (batch, time, 32)
    nn.TransformerEncoderLayer(32, 4, batch_first=True)   # good
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.probed import probe_result
from curv._logs.history import History
from curv._logs.probe_tags import MIXING
from curv._logs.tags import ALTERNATES
from curv._stats.estimate import rounded

_SEQUENCE_LAYERS = "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"
_STATISTICS = "mean", "var", "std", "var_mean", "std_mean"


def check(history: History) -> Answer:
    result = probe_result(history, MIXING)
    if isinstance(result, NotChecked):
        return result
    if not (found := result.get("found")):
        return None
    function, shape, axis = found["function"], tuple(found["shape"]), found["axis"]
    if function in _STATISTICS and history.details.get(ALTERNATES):
        return NotChecked("the model takes a statistic of the batch, as a GAN's discriminator may")
    through = f" They first meet in `{function}`." if function else ""
    advice = (
        "Check the `dim` of each softmax, mean and norm there, and that axes are swapped by `transpose`, not `view`."
    )
    if function in _SEQUENCE_LAYERS:
        advice = (
            "Match the layer's `batch_first` to its input, which needs an axis of time: without it, the layer takes "
            "(time, batch, features). Swap axes by `transpose`, not `view`."
        )
    return Finding(
        "The examples of a batch affect each other's outputs",
        f"One output depends on {found['reached']} of the {shape[axis]} examples in an input of shape {shape}, and "
        f"{rounded(100 * found['share'])}% of its gradient goes to the others. Axis {axis} holds the examples, since "
        f"{found['why']}.{through}",
        advice,
        result["step"],
        found["layer"],
        source=found["source"],
        is_certain=True,
    )
