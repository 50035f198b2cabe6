"""A model that is trained to predict its next input can see that input.

It learns to copy, so its training and validation losses look excellent, and it fails when it has to generate. The
usual causes are a missing or wrong causal mask, a bidirectional layer, symmetric padding, and labels that were not
shifted. The check applies where the targets are an input moved along time, so BERT and an encoder are no finding.

    hidden = block(hidden)                         # bad
    hidden = block(hidden, src_mask=causal_mask)   # good
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.probed import probe_result
from curv._logs.history import History
from curv._logs.probe_tags import LEAK
from curv._stats.estimate import rounded

_RECURRENT = "Make the layer one-directional: leave out `bidirectional=True`."
_CONVOLUTION = "Pad the sequence on the left only, by (kernel size - 1) × dilation."
_MASK = "Give it a causal mask, and check the mask's sign and diagonal: position t may see only positions up to t."
_ADVICE = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _RECURRENT),
    **dict.fromkeys(("conv1d", "conv2d"), _CONVOLUTION),
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention", "matmul", "bmm", "einsum"), _MASK),
}
_OTHER = (
    "Make every operation along time causal: mask the attention, pad on the left, and pool or normalise no later step."
)


def check(history: History) -> Answer:
    result = probe_result(history, LEAK)
    if isinstance(result, NotChecked):
        return result
    if not (found := result.get("found")):
        return None
    position, label, share = found["position"], found["label"], rounded(100 * found["share"])
    place = {"step": result["step"], "layer": found["layer"], "source": found["source"], "is_certain": True}
    if position == label:
        return Finding(
            "The model is trained to copy its input, and not to predict the next one",
            f"The labels equal the inputs. The output at position {position} sees that input ({share}% of its "
            "gradient) and no later one.",
            "Shift the labels by one: compare `logits[:, :-1]` with `tokens[:, 1:]`.",
            **place,
        )
    through = f" It enters through `{found['function']}`." if found["function"] else ""
    return Finding(
        "The model can see the labels that it is trained to predict",
        f"The label of position {position} is the input at position {label}, and {share}% of that prediction's "
        f"gradient goes to the inputs from there on.{through}",
        _ADVICE.get(found["function"], _OTHER),
        **place,
    )
