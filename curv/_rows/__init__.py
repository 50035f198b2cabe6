"""Per-example gradients and Hessian square roots, stored as factors instead of dense matrices.

A "row" is one vector in parameter space, such as one example's gradient. One backward pass gives a "stack" of rows,
one for each example. For a Linear layer a row is Σₜ backpropₜ ⊗ inputₜ, so its norms and inner products can be
computed from the layer's inputs and backprops (the gradients at its output). This package only handles tensors.

Shapes use these letters throughout: k stacks, n examples, G convolution groups, T positions (tokens or pixels),
and a parameter of P = G·L·R numbers, viewed as G matrices of L × R.
"""

from curv._rows.conv_patches import ConvGeometry, Patches
from curv._rows.factor import Factor
from curv._rows.joining import Stacks, concatenate, stack
from curv._rows.precision import coarsest, is_half, tolerance, working_dtype
from curv._rows.rows import Rows, second_moment
from curv._rows.scaled import scale_columns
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
    "scale_columns",
    "second_moment",
    "stack",
    "tolerance",
    "working_dtype",
]
