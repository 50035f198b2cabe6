"""Gradient SNR, of sampled gradients and of policies."""
