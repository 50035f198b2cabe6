"""Writes logs to JSONL, TensorBoard and wandb, and reads JSONL logs back."""
