"""Saving and restoring the user's state.

`ModelState` is the one way to restore a model. It uses an `UndoLog` for writes to tensors, and `Reachable` to find
what lies outside the model. `RandomState` and `OptimizerState` do the same for generators and optimizers.
`ModelSnapshot` adds a copy of the weights to a `ModelState` and a `RandomState`, for use after the call has returned.
"""
