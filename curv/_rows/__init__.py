"""Stacks of rows in parameter space, kept in factored form. Tensors only.

Shapes use these letters throughout: k stacks (one for each cotangent), n examples, G groups,
T positions, and a parameter of P = G·L·R numbers, seen as G matrices of L × R.
"""

from curv._rows.conv_patches import ConvGeometry, Patches
from curv._rows.factor import Factor
from curv._rows.joining import Stacks, concatenate, stack
from curv._rows.precision import coarsest, is_half, tolerance, working_dtype
from curv._rows.rows import Rows, second_moment
from curv._rows.terms import DenseTerm, LookupTerm, OuterTerm, Term

__all__ = [
    "ConvGeometry",
    "DenseTerm",
    "Factor",
    "LookupTerm",
    "OuterTerm",
    "Patches",
    "Rows",
    "Stacks",
    "Term",
    "coarsest",
    "concatenate",
    "is_half",
    "second_moment",
    "stack",
    "tolerance",
    "working_dtype",
]
