"""Answers over a whole dataset: `example_scores`, `influence` and `compare_gradients`."""
