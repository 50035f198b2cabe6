"""The tags that the probes of `curv check` write."""

# Each of these has a dict with the `step` and the probe's result, or with the `reason` why there is none.
LEAK, MIXING, TERMS = "probe/leak", "probe/mixing", "probe/terms"
WORST_EXAMPLE, WORST_SHARE = "probe/worst_example", "probe/worst_example_share"

MEANINGS = {
    WORST_EXAMPLE: "At a jump of the loss: the index in the batch of the example with the largest gradient.",
    WORST_SHARE: "That example's share of the squared gradient norms of all examples, in the last layer.",
}
