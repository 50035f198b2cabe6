"""Finds the packages, which pyproject.toml cannot do beside a renamed folder. The metadata is there."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["curv", "curv.*", "autograd_lib"]), "curv_experiments"])
