"""One budget, one trial pass, one way to cut batches."""
