"""Statistics of gradients and curvature, and their confidence intervals, independent of any model."""
