"""Saving and restoring the user's state: modules, other tensors, variables, optimizers and random generators."""
