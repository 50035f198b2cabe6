"""A curvature matrix that is never formed, and what can be asked of it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from curv._curvature import landscape
from curv._curvature.backend import Backend
from curv._curvature.density import Density
from curv._curvature.stability import UpdateRule, estimated_trace, rate_from
from curv._errors import CurvError, InputError
from curv._linalg import hutchinson
from curv._linalg.lanczos import Eigenpairs, lanczos
from curv._linalg.matrix import Matrix
from curv._linalg.minres import solve
from curv._options import integer, number
from curv._stats.estimate import Estimate, exact
from curv._workload.grad_mode import differentiable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from scipy.sparse.linalg import LinearOperator

_TRACE_PRODUCTS = 32  # a few percent of error, which is far less than the formula's own


class Diagonal(NamedTuple):
    """A matrix's diagonal, and each entry's 95% interval. Where it is `exact`, the three are equal."""

    value: Tensor
    low: Tensor
    high: Tensor
    exact: bool

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each coordinate, with `value`, `low` and `high`."""
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name).cpu().numpy() for name in ("value", "low", "high")})


class Operator:
    """A symmetric P × P curvature matrix, made by `curv.curvature`.

    Attributes:
        kind: Which matrix it is.
        samples: The sampled root rows for each example, or None if nothing was sampled.
        shape: (P, P).
        parameter_shapes: {name: shape}, in the order in which flat vectors hold the parameters.
        dtype: That of the parameters, and at least float32.
        device: That of the parameters.
    """

    def __init__(self, backend: Backend, scale: Tensor | None, rule: UpdateRule) -> None:
        self._backend, self._scale, self._rule = backend, scale, rule
        self.kind, self.samples = backend.kind, backend.samples
        self.parameter_shapes: Mapping[str, torch.Size] = backend.shapes
        self.shape = torch.Size((backend.size, backend.size))
        self.dtype, self.device = backend.dtype, backend.device

    def __repr__(self) -> str:
        sampled = f", samples={self.samples}" if self.samples else ""
        scaled = "" if self._scale is None else ", preconditioned"
        return f"<curv.Operator {self.kind}, {self.shape[0]:,} × {self.shape[1]:,}{sampled}{scaled}>"

    def __matmul__(self, vectors: Any) -> Tensor:
        """The product with a vector (P,) or a block (P, k). It is not differentiable."""
        with self._matrix() as matrix:
            return self._by_columns(vectors, lambda stack: matrix.multiply(stack.to(self.dtype)))

    def to_scipy(self) -> "LinearOperator":
        """The same matrix, for `scipy.sparse.linalg`."""
        from scipy.sparse.linalg import LinearOperator

        def product(array: Any) -> Any:
            return (self @ torch.tensor(array.copy())).cpu().numpy()

        dtype = str(self.dtype).removeprefix("torch.")
        return LinearOperator(tuple(self.shape), product, product, product, dtype, product)

    def top_eigenvalues(self, k: int = 1, *, tol: float | None = None, max_products: int | None = None) -> Tensor:
        """The k algebraically largest eigenvalues, largest first. Raises if they do not converge."""
        with self._matrix() as matrix:
            return _converged(self._eigenpairs(matrix, k, True, tol, max_products)).values

    def eigenpairs(
        self,
        k: int = 1,
        *,
        which: Literal["largest", "smallest"] = "largest",
        start: Eigenpairs | Tensor | None = None,
        tol: float | None = None,
        max_products: int | None = None,
    ) -> Eigenpairs:
        """The k eigenpairs at one end of the spectrum, with their residuals. Warns if they do not converge.

        Args:
            start: An earlier result, or vectors (P, j), to start from. It saves products if the matrix is similar.
            tol: The largest ‖Av − λv‖/|λ|; by default 1e-8 in float64, 1e-4 in float32, 1e-2 in half precision.
            max_products: By default 300·k.
        """
        if which not in ("largest", "smallest"):
            raise InputError(f'`which` must be "largest" or "smallest", not {which!r}.')
        guesses = None if start is None else self._rows_of(start)
        with self._matrix() as matrix:
            pairs = self._eigenpairs(matrix, k, which == "largest", tol, max_products, guesses)
        if not pairs.converged:
            warnings.warn(_unconverged(pairs), RuntimeWarning, stacklevel=2)
        return pairs

    def to_weights(self, vectors: Eigenpairs | Tensor) -> Tensor:
        """Maps vectors v, (P,) or (P, k), from the optimizer's coordinates to the weights': D^-½v.

        An eigenvector of D^-½AD^-½ becomes one of D⁻¹A, along which the weights move. It is not normalised. Without
        an adaptive optimizer, the vectors stay as they are."""
        return self._by_columns(vectors, lambda rows: rows.to(self.dtype) * (1 if self._scale is None else self._scale))

    def alignment(self, vectors: Eigenpairs | Tensor) -> Tensor:
        """The squared cosine (k,) of the gradient with each vector, in the operator's coordinates.

        For eigenpairs, the sum is the share of the gradient's squared norm that lies in their span."""
        with self._matrix():
            return landscape.alignment(self._backend, self._scale, self._rows_of(vectors))

    def loss_along(self, vectors: Eigenpairs | Tensor, distances: Any) -> Tensor:
        """The mean loss (k, m) at the weights θ + t·`to_weights(v)`, for each vector v and each of m distances t."""
        with self._matrix():
            return landscape.losses_along(self._backend, self._rows_of(self.to_weights(vectors)), distances)

    def plot_loss(self, pairs: Eigenpairs, distances: Any = None, *, ax: "Axes | None" = None) -> "Figure":
        """Draw `loss_along` each eigenvector, and dashed the parabola that its slope and eigenvalue predict.

        By default there are 21 distances, as far as the sharpest parabola takes to add the present loss."""
        if not isinstance(pairs, Eigenpairs):
            raise InputError(f"`plot_loss` takes the result of `eigenpairs`, not a {type(pairs).__name__}.")
        with self._matrix():
            return landscape.figure(self._backend, self._rows_of(self.to_weights(pairs)), pairs.values, distances, ax)

    def max_learning_rate(
        self, *, batch_size: int | None = None, tol: float | None = None, max_products: int | None = None
    ) -> float:
        """The largest learning rate at which the optimizer is stable on the quadratic with this curvature.

        With top eigenvalue λ, that is 2/λ for gradient descent, 2(1 + β)/λ with momentum β, and
        2(1 + β₁)/((1 − β₁)λ) for Adam (Cohen et al. 2022). Nesterov momentum, dampening and weight decay count
        too. Of the chosen parameters' groups it is the fastest one's rate, with the others kept in proportion.
        It is a ceiling: `curv.tune` finds the rate to use. It warns if Adam has taken too few steps to tell.

        Args:
            batch_size: The examples in one step, over all ranks and micro-batches. With it, the gradient noise of
                such batches counts too, which matters most at small sizes. Give `curvature` a large batch.
        """
        if batch_size is not None:
            batch_size = integer("batch_size", batch_size)
            if self.kind not in ("hessian", "ggn", "fisher"):
                raise InputError(
                    f'kind="{self.kind}" keeps no data, so it cannot tell the noise of a `batch_size`. Use kind="ggn".'
                )
        rate, caveat = self._stable_rate(batch_size, tol, max_products)
        if caveat:
            warnings.warn(f"{caveat}.", stacklevel=2)
        return rate

    def _stable_rate(
        self, batch_size: int | None = None, tol: float | None = None, max_products: int | None = None
    ) -> tuple[float, str]:
        """The rate, and why it cannot be trusted yet, if it cannot."""
        backend, noise = self._backend, 0.0
        factor = self._descended_sign() * backend.loss_scale(batch_size)
        with self._matrix(preconditioned=False) as matrix:
            update = self._rule.sharpness(matrix, self._scale, factor)
            top = float(_converged(self._lanczos(update, 1, True, tol, max_products)).values)
            del update
            if batch_size:
                weights = self._rule.noise_weights(matrix, self._scale)
                if (trace := backend.trace(weights)) is None:
                    trace = estimated_trace(matrix, weights, _TRACE_PRODUCTS, self._generator())
                noise = factor * trace / (batch_size * backend.terms_per_example)
        return rate_from(top, noise), self._rule.caveat

    def _descended_sign(self) -> int:
        """What makes this matrix the curvature of what the optimizer descends. The Fisher has no sign."""
        sign = self._rule.sign
        if sign < 0 and self.kind not in ("hessian", "fisher"):
            raise InputError(
                f'The optimizer has maximize=True, but kind="{self.kind}" describes a convex loss, which has no '
                'maximum. Pass the objective that it climbs, with kind="hessian".'
            )
        return 1 if self.kind == "fisher" else sign

    def trace(self, *, products: int = 100) -> Estimate:
        """tr A: exact where the rows or factors give it, else from `products` products, by Hutch++."""
        with self._matrix():
            return self._scalar(self._backend.trace(self._scale), hutchinson.trace_sample, products)

    def frobenius_norm(self, *, products: int = 100) -> Estimate:
        """‖A‖_F: exact where the rows or factors give it, else from `products` products, by Hutch++."""
        with self._matrix():
            square = self._scalar(self._backend.sq_norm(self._scale), hutchinson.sq_norm_sample, products)
        return Estimate(square.value**0.5, max(square.low, 0) ** 0.5, square.high**0.5, True)

    def diagonal(self, *, products: int = 100) -> Diagonal:
        """diag A: exact where the rows or factors give it, else from `products` products, by Diag++."""
        products = integer("products", products, least=4)
        with self._matrix() as matrix:
            if (known := self._backend.diagonal(self._scale)) is not None:
                return Diagonal(known, known, known, True)
            value, margin = hutchinson.deflated_sum(matrix, hutchinson.diagonal_sample, products, self._generator())
            return Diagonal(value, value - margin, value + margin, products >= matrix.size)

    def density(self, *, probes: int = 8, steps: int = 64) -> Density:
        """The distribution of the eigenvalues, by stochastic Lanczos quadrature, in probes·steps products."""
        probes = integer("probes", probes)
        steps = integer("steps", steps)
        with self._matrix() as matrix:
            nodes, weights, residuals = hutchinson.quadrature(matrix, probes, steps, self._generator())
        return Density(nodes, weights, matrix.size, self.kind, residuals)

    def solve(self, vectors: Any, damping: float, *, tol: float | None = None, max_products: int = 2000) -> Tensor:
        """(A + damping·I)⁻¹v for a vector (P,) or a block (P, k): from the factors, or else by MINRES.

        MINRES also solves indefinite systems. It raises unless the relative residual, measured by a last
        product, is at most `tol`: by default 1e-10 in float64, 1e-4 in float32, 1e-2 in half precision.
        """
        damping = number("damping", damping)
        goal = self._tolerance(tol, in_float64=1e-10)
        max_products = integer("max_products", max_products, least=2)
        with self._matrix() as matrix:

            def solutions(stack: Tensor) -> Tensor:
                if (spectrum := self._backend.spectrum(self._scale)) is not None:
                    return spectrum.solve(stack.to(self.dtype), damping)
                found = [solve(matrix, vector, damping, tol=goal, max_products=max_products) for vector in stack]
                return torch.stack(found).to(self.dtype).to(self.device)

            return self._by_columns(vectors, solutions)

    @contextmanager
    def _matrix(self, preconditioned: bool = True) -> Iterator[Matrix]:
        """Yields the matrix for the solvers, with the caller's autocast and inference mode turned off."""
        backend, scale = self._backend, self._scale if preconditioned else None

        def scaled(vectors: Tensor) -> Tensor:
            return backend.multiply(vectors) if scale is None else backend.multiply(vectors * scale).mul_(scale)

        with differentiable(self.device):
            yield Matrix(scaled, backend.size, self.dtype, self.device, backend.capacity, backend.agree)

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._backend.seed % 2**63)

    def _by_columns(self, vectors: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `function`, which maps (k, P) to (k, P), to `vectors` of shape (P,) or (P, k)."""
        block = self._checked(vectors)
        if block.ndim == 1:
            return function(block.contiguous()[None])[0]
        return function(block.T.contiguous()).T if block.numel() else block.to(self.dtype)

    def _rows_of(self, vectors: Any) -> Tensor:
        """Returns `vectors`, (P,) or (P, k), as (k, P)."""
        return self._checked(vectors).to(self.dtype).reshape(self.shape[0], -1).T

    def _checked(self, vectors: Any) -> Tensor:
        size, vectors = self.shape[0], vectors.vectors if isinstance(vectors, Eigenpairs) else vectors
        with self._backend.ranks.together():
            if not hasattr(vectors, "shape") or len(vectors.shape) not in (1, 2) or len(vectors) != size:
                found = f"shape {tuple(vectors.shape)}" if hasattr(vectors, "shape") else type(vectors).__name__
                raise InputError(
                    f"The operator takes a tensor of shape ({size},) or ({size}, k), not {found}. "
                    "`torch.nn.utils.parameters_to_vector` flattens a list of tensors."
                )
            block = torch.as_tensor(vectors, device=self.device).detach()
            if block.is_complex() or not block.isfinite().all():
                raise InputError("The vector must be real and finite.")
        self._backend.require_common(block)
        return block

    def _tolerance(self, tol: float | None, in_float64: float) -> float:
        if tol is None:
            return {8: in_float64, 4: 1e-4}.get(self._backend.precision.itemsize, 1e-2)
        return number("tol", tol)

    def _eigenpairs(
        self, matrix: Matrix, k: int, largest: bool, tol: float | None, limit: int | None, start: Tensor | None = None
    ) -> Eigenpairs:
        k = integer("k", k)
        if k > matrix.size:
            raise InputError(f"`k` is {k}, but the matrix has only {matrix.size} eigenvalues.")
        if (spectrum := self._backend.spectrum(self._scale)) is not None:
            return spectrum.eigenpairs(k, largest)
        return self._lanczos(matrix, k, largest, tol, limit, start)

    def _lanczos(
        self, matrix: Matrix, k: int, largest: bool, tol: float | None, limit: int | None, start: Tensor | None = None
    ) -> Eigenpairs:
        limit = 300 * k if limit is None else limit
        limit = integer("max_products", limit, least=k)
        tol = self._tolerance(tol, in_float64=1e-8)
        return lanczos(
            matrix, k, largest=largest, tol=tol, max_products=limit, generator=self._generator(), start=start
        )

    def _scalar(self, known: float | None, sampler: hutchinson.Sampler, products: int) -> Estimate:
        """Returns the `known` value, or else estimates it by Hutch++."""
        products = integer("products", products, least=4)
        if known is not None:
            return exact(known)
        with self._matrix() as matrix:
            value, margin = map(float, hutchinson.deflated_sum(matrix, sampler, products, self._generator()))
        return Estimate(value, value - margin, value + margin, True)


def _unconverged(pairs: Eigenpairs) -> str:
    worst = int(pairs.residuals.argmax())
    return (
        f"The eigenvalues did not converge in {pairs.products} products: {pairs.values[worst]:.6g} still has a "
        f"residual of {pairs.residuals[worst]:.2g}. Raise `max_products` or `tol`."
    )


def _converged(pairs: Eigenpairs) -> Eigenpairs:
    if not pairs.converged:
        raise CurvError(f"{_unconverged(pairs)} `eigenpairs` returns what was reached.")
    return pairs
