"""Choosing a batch size and a learning rate by short branches of real training."""
