"""Iterative solvers, randomised estimators and Kronecker algebra, independent of any model."""
