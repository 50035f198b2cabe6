"""Solvers and matrix algebra. No model in sight."""
