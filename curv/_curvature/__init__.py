"""`curv.curvature`: the Hessian and related matrices as linear operators."""
