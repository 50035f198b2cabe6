"""`curvature`: a model's Hessian, or a relative of it, as an operator."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from torch import nn

from curv._budget import Budget
from curv._capture.roots import DEFAULT_SAMPLES, MAX_EXACT_ROWS
from curv._curvature.backend import Backend
from curv._curvature.block_diagonal import BlockDiagonalBackend
from curv._curvature.operator import Operator
from curv._curvature.passes import Passes
from curv._curvature.stability import UpdateRule, flat_scale
from curv._curvature.streamed import StreamedBackend
from curv._distributed import Ranks
from curv._errors import InputError
from curv._optimizers import divisors
from curv._options import choice, integer
from curv._workload import LossFunction, TrainingStep, Workload
from curv._workload.grad_mode import differentiable
from curv._workload.gradient import step_gradient

Kind = Literal["hessian", "ggn", "fisher", "kron", "ekfac", "diag"]


def curvature(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    kind: Kind = "ggn",
    optimizer: Any = None,
    params: str | Iterable[str] | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
    distributed: bool = True,
) -> Operator:
    """A curvature matrix of the mean loss over `data`, at the model's present parameters.

    With per-example losses ℓᵢ, their gradients gᵢ, and the Jacobians Jᵢ of the model's output:

    - `hessian`: mean(∇²ℓᵢ) in the parameters, for any loss. It can have negative eigenvalues.
    - `ggn`: the Gauss-Newton matrix mean(Jᵢᵀ ∇²ℓᵢ Jᵢ), for a loss that is convex in the output (Schraudolph 2002).
    - `fisher`: the empirical Fisher mean(gᵢgᵢᵀ).
    - `kron`: `ggn` with one block for each parameter, and Kronecker factors for weights (Martens and Grosse 2015).
    - `ekfac`: the eigenvectors of `kron`, with the diagonal of `ggn` in that basis (George et al. 2018).
    - `diag`: the diagonal of `ggn`.

    Args:
        data: One batch `(inputs, targets)`, or an iterable of batches.
        loss: `(output, targets)` to a scalar or one loss for each example. None uses the model's own.
        training_step: In place of `loss`: from a batch, as the loader yields it, to its scalar loss.
        optimizer: With Adam, AdamW or RMSprop, which divide by D, the matrix A becomes D^-½ A D^-½.
            `max_learning_rate` also takes momentum and weight decay from it, and from SGD.
        params: Names or globs. By default, all parameters that require gradients.
        samples: Build `ggn` or its approximations from this many labels drawn for each example. By default
            only `kron`, `ekfac` and `diag` sample, and only above 100 outputs for each example.
        seed: For those draws and the solvers' random vectors.
        memory_limit: In bytes. By default, half of what is free.
        check: Whether to check the layer rules against autograd, and that examples do not interact.
        distributed: Whether to combine the data of all ranks, if there is a process group.

    >>> import torch
    >>> model = nn.Linear(2, 1, bias=False)
    >>> batch = torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.zeros(2, 1)
    >>> op = curvature(model, batch, nn.MSELoss(), kind="hessian")
    >>> [round(value, 4) for value in op.top_eigenvalues(2).tolist()]
    [4.0, 1.0]
    >>> round(op.max_learning_rate(), 4)
    0.5
    """
    ranks = Ranks(distributed)
    with ranks.together():
        choice("kind", kind, get_args(Kind))
        if samples is not None:
            samples = integer("samples", samples)
            if kind in ("hessian", "fisher"):
                raise InputError(f'kind="{kind}" uses the true labels, so it takes no `samples`. Use kind="ggn".')
        seed = integer("seed", seed, None)
        workload = Workload(model, loss, params, training_step, precise=False)
        passes = Passes(workload, data, Budget(memory_limit, workload.device), check, kind)
        parameters = passes.capture.parameters
        rule, found = UpdateRule.of(optimizer, parameters), divisors(optimizer, parameters)

    with differentiable(passes.capture.device):
        if kind in ("hessian", "ggn", "fisher"):
            backend: Backend = StreamedBackend(kind, passes, ranks, samples, seed)
        else:
            if samples is None and max(ranks.gather(passes.root_count)) > MAX_EXACT_ROWS:
                samples = DEFAULT_SAMPLES
            backend = BlockDiagonalBackend(kind, passes, ranks, samples, seed)
        scale = None
        if found:
            with passes.pinned():
                scale = flat_scale(found, step_gradient(map(passes.evaluate, passes), parameters, ranks))
            backend.held_bytes += 2 * backend.size * backend.dtype.itemsize
    return Operator(backend, scale, rule)
