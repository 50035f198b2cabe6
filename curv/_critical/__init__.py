"""`critical_batch`: the one-step estimates of a useful batch size."""
