"""Tags for what the graph, the gradients and the weights show about the model, the loss and the data."""

# Their values are JSON objects.
LOSS_FORM = "curv/loss_form"
SQUASHED, UNNORMALISED, BROADCAST = "curv/squashed", "curv/unnormalised", "curv/broadcast"
UNTRAINED, ROUNDED = "curv/untrained", "curv/rounded"
GAINS, IDENTICAL_UNITS = "curv/gains", "curv/identical_units"
FIRST_LAYERS, HEAD = "curv/first_layers", "curv/head"

TOP_CLASS, TOP_CLASS_EXCESS = "labels/top_class", "labels/top_class_excess"
MEANINGS = {
    TOP_CLASS: "the class that the batch holds most in excess of the predictions, by the last bias's gradient",
    TOP_CLASS_EXCESS: "that class's share of the batch, less its mean predicted probability",
}
