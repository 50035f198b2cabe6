"""Slow, obvious float64 versions of what curv computes. Shares no code with it; see docs/statistics.md.

Most functions take `(model, batch, loss)` and work on a float64 copy of the model. A batch is
`(inputs, targets)`. A loss is a `torch.nn` loss, a callable that gives one loss per example, or a callable
that gives the plain mean of such losses. `names` picks parameters; the default is all that train.
Matrices are over those parameters, flattened and joined in `named_parameters()` order.
"""

import copy
import math

import torch
from torch import nn

NAN = math.nan


def double(value):
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).double()
    if isinstance(value, dict):
        return {key: double(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(double(item) for item in value)
    return value.detach().double() if torch.is_tensor(value) and value.is_floating_point() else value


def forward(model, inputs):
    if isinstance(inputs, dict):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    return getattr(output, "logits", output)


def example_losses(loss, output, targets):
    """The l_i: each example's share of the loss."""
    n = len(output)
    if not hasattr(loss, "reduction"):
        value = loss(output, targets)
        if value.ndim:
            return value
        return torch.stack([loss(output[i : i + 1], targets[i : i + 1]) for i in range(n)])
    unreduced = double(loss)
    unreduced.reduction = "none"
    terms = unreduced(output, targets)
    shares = terms.reshape(n, -1).sum(1)
    if loss.reduction != "mean":
        return shares
    count = terms.numel()
    if isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss)) and not targets.is_floating_point():
        kept = targets[targets != loss.ignore_index]
        count = len(kept) if loss.weight is None else unreduced.weight[kept].sum()
    return shares * n / count


def _setup(model, batch, names):
    model, (inputs, targets) = double(model), double(batch)
    named = model.named_parameters()
    params = {name: p for name, p in named if (p.requires_grad if names is None else name in names)}
    return model, inputs, targets, params


def _flat_grad(scalar, tensors, **options):
    if not scalar.requires_grad:
        return torch.cat([torch.zeros_like(t).flatten() for t in tensors])
    grads = torch.autograd.grad(scalar, tensors, retain_graph=True, materialize_grads=True, **options)
    return torch.cat([g.flatten() for g in grads])


def _jacobian(vector, tensors):
    return torch.stack([_flat_grad(entry, tensors) for entry in vector.flatten()])


def gradient_matrix(model, batch, loss, names=None):
    """G, of shape (n, P), by one plain backward pass an example."""
    model, inputs, targets, params = _setup(model, batch, names)
    return _jacobian(example_losses(loss, forward(model, inputs), targets), list(params.values()))


def per_example_grads(model, batch, loss, names=None):
    """{name: (n, *shape)}."""
    params = _setup(model, batch, names)[3]
    parts = gradient_matrix(model, batch, loss, names).split([p.numel() for p in params.values()], 1)
    return {name: part.reshape(-1, *p.shape) for (name, p), part in zip(params.items(), parts, strict=True)}


def fisher(model, batch, loss, names=None):
    G = gradient_matrix(model, batch, loss, names)
    return G.T @ G / len(G)


def _output_hessians(loss, output, targets):
    """Each l_i's Hessian in its own flattened output."""
    output = output.detach().requires_grad_()
    total = example_losses(loss, output, targets).sum()
    slopes = _flat_grad(total, [output], create_graph=True).view(len(output), -1)
    return _jacobian(slopes.sum(0), [output]).view(-1, *slopes.shape).transpose(0, 1)


def gauss_newton(model, batch, loss, names=None):
    model, inputs, targets, params = _setup(model, batch, names)
    output = forward(model, inputs)
    jacobians = [_jacobian(row, list(params.values())) for row in output]
    inner = _output_hessians(loss, output, targets)
    return sum(J.T @ L @ J for J, L in zip(jacobians, inner, strict=True)) / len(output)


def hessian(model, batch, loss, names=None):
    model, inputs, targets, params = _setup(model, batch, names)
    mean = example_losses(loss, forward(model, inputs), targets).mean()
    tensors = list(params.values())
    return _jacobian(_flat_grad(mean, tensors, create_graph=True), tensors)


def _run_recording(model, inputs, name):
    """The model's output, the layer that owns `name`, and (input, output) of each of its calls."""
    layer, calls = model.get_submodule(name.rpartition(".")[0]), []

    def record(_, args, output):
        calls.append((args[0].detach().clone(), output))
        return output.clone()  # what follows may work in place

    with layer.register_forward_hook(record):
        return forward(model, inputs), layer, calls


def layer_statistics(model, batch, loss, name):
    model, inputs, targets, _ = _setup(model, batch, None)
    output, _, calls = _run_recording(model, inputs, name)
    outputs = [y for _, y in calls]
    return {
        "sparsity": torch.cat([y.flatten() <= 0 for y in outputs]).double().mean().item(),
        "mean_activation": torch.cat([x.flatten() for x, _ in calls]).double().mean().item(),
        "mean_backprop": _flat_grad(example_losses(loss, output, targets).sum(), outputs).mean().item(),
    }


def _by_position(layer, y):
    """A layer's output as (n, positions, channels)."""
    if hasattr(layer, "kernel_size"):
        return y.flatten(2).mT
    return y.reshape(len(y), -1, y.shape[-1])


def _activations(layer, x):
    """(n, positions, channels, inputs): what multiplies each weight, found by setting weights to one."""
    if isinstance(layer, nn.Embedding):
        hot = nn.functional.one_hot(x.reshape(len(x), -1), layer.num_embeddings).double()
        if layer.padding_idx is not None:
            hot[..., layer.padding_idx] = 0
        return hot[:, :, None].expand(-1, -1, layer.embedding_dim, -1)
    unit, columns = copy.deepcopy(layer).requires_grad_(False), []
    unit.bias = None
    for j in range(layer.weight[0].numel()):
        unit.weight.zero_().view(len(unit.weight), -1)[:, j] = 1
        columns.append(_by_position(layer, unit(x)))
    return torch.stack(columns, -1)


def kronecker_factors(model, batch, loss, name, form):
    """One (left, right) pair a group, for a Linear, ConvNd or Embedding weight. `form`: expand or reduce."""
    model, inputs, targets, _ = _setup(model, batch, None)
    output, layer, calls = _run_recording(model, inputs, name)
    n, outputs = len(output), [y for _, y in calls]
    a = torch.cat([_activations(layer, x) for x, _ in calls], 1)
    inner = _output_hessians(loss, output, targets)
    values, vectors = torch.linalg.eigh(inner)
    roots = vectors * values.clamp(min=0).sqrt()[:, None] * (inner.diagonal(0, 1, 2) != 0)[..., None]
    b = []
    for row in roots.unbind(2):
        grads = torch.autograd.grad(output, outputs, row.reshape(output.shape), retain_graph=True)
        b.append(torch.cat([_by_position(layer, g) for g in grads], 1))
    b = torch.stack(b, 1)  # example, root row, position, channel
    active = (b != 0).any(3).any(1)
    if isinstance(layer, nn.Embedding):
        active &= a.any(3).any(2)  # `padding_idx` is padding too
        b = b * active[:, None, :, None]
    width, pairs = b.shape[-1] // getattr(layer, "groups", 1), []
    for start in range(0, b.shape[-1], width):
        a_group, b_group = a[:, :, start], b[..., start : start + width]
        if form == "expand":
            a_rows, b_rows = a_group[active], b_group.reshape(-1, width)
        else:
            means = [a_group[i][active[i]].mean(0) for i in range(n) if active[i].any()]
            a_rows = torch.stack(means) if means else a_group[active]
            b_rows = b_group.sum(2).reshape(-1, width)
        A, B = a_rows.T @ a_rows / max(len(a_rows), 1), b_rows.T @ b_rows / n
        pairs.append((A, B) if isinstance(layer, nn.Embedding) else (B, A))
    return pairs


def kronecker(model, batch, loss, name, form):
    pairs = kronecker_factors(model, batch, loss, name, form)
    return torch.block_diag(*(torch.kron(left, right) for left, right in pairs))


def ekfac(model, batch, loss, name, form):
    """Unique only where the factors' nonzero eigenvalues are distinct."""
    pairs = kronecker_factors(model, batch, loss, name, form)
    bases = [[torch.linalg.eigh(factor)[1].contiguous() for factor in pair] for pair in pairs]
    U = torch.block_diag(*(torch.kron(*pair) for pair in bases))
    return U * (U.T @ gauss_newton(model, batch, loss, [name]) @ U).diagonal() @ U.T


def _spectrum(matrix):
    return torch.linalg.eigvalsh(matrix).flip(0)


def _ratio(top, bottom):
    return float(top) / float(bottom) if bottom != 0 else NAN


def lyapunov(H, sigma, rcond=1e-6):
    """X with HX + XH = 2 sigma in H's kept span, the pseudo-inverse of H, and its rank."""
    values, vectors = torch.linalg.eigh(H)
    kept = values > rcond * values.max()
    values, U = values[kept], vectors[:, kept]
    X = U @ (2 * (U.T @ sigma @ U) / (values[:, None] + values)) @ U.T
    return X, U / values @ U.T, len(values)


def statistics(H, G, theta, rcond=1e-6, lmb=1e-3):
    """Every statistic of one block, and its "spectra" (all P values, descending). 0/0 is NaN."""
    n, P = G.shape
    g = G.mean(0)
    sigma = (G - g).T @ (G - g) / n
    X, pinv, rank = lyapunov(H, sigma, rcond)
    d = pinv @ g
    spectra = {"hess": _spectrum(H), "sigma": _spectrum(sigma), "lyap": _spectrum(X)}
    H_l2, damped = spectra["hess"][0], torch.linalg.inv(H + lmb * torch.eye(P, dtype=H.dtype))
    H_erank, lyap_erank = _ratio(H.trace(), H_l2), _ratio(X.trace(), spectra["lyap"][0])
    rho, grad_curv = _ratio(P, lyap_erank), _ratio(g @ H @ g, g @ g)
    values = {
        "sigma_l2": spectra["sigma"][0],
        "sigma_erank": _ratio(sigma.trace(), spectra["sigma"][0]),
        "H_l2": H_l2,
        "H_fro": H.norm(),
        "H_erank": H_erank,
        "H_rank": rank,
        "iH_l2": _spectrum(damped)[0],
        "iH_fro": damped.norm(),
        "grad_fro": g.norm(),
        "param_fro": theta.norm(),
        "grad_curv": grad_curv,
        "newton_curv": _ratio(d @ H @ d, d @ d),
        "newton_fro": d.norm(),
        "fisher_l2": _spectrum(G.T @ G / n)[0],
        "step_openai": _ratio(1, grad_curv),
        "step_div_inf": _ratio(2, H_l2),
        "step_div_1": _ratio(2, H.trace()),
        "step_div_1_adjusted": _ratio(_ratio(2, H.trace()), rho),
        "regret_newton": g @ d / 2,
        "regret_gradient": _ratio((g @ g) ** 2, 2 * g @ H @ g),
        "lyap_erank": lyap_erank,
        "rho": rho,
        "rho_rank": _ratio(rank, lyap_erank),
        "noise_variance_pinv": (pinv @ sigma).trace(),
        "diversity": _ratio(G.square().sum(1).mean(), g @ g),
        "batch_openai": _ratio((H @ sigma).trace(), g @ H @ g),
        "batch_jain_simple": 1 + H_erank,
        "batch_jain_full": 1 + rho * H_erank,
    }
    return {name: float(value) for name, value in values.items()} | {"spectra": spectra}


def curvature_blocks(model, batch, loss, method="exact", form="reduce", names=None):
    """{name: dense H}. "kron" and "ekfac" approximate the weights of Linear, ConvNd and Embedding layers."""
    whole, blocks, end = gauss_newton(model, batch, loss, names), {}, 0
    for name, parameter in _setup(model, batch, names)[3].items():
        span = slice(end, end := end + parameter.numel())
        blocks[name] = whole[span, span]
        owner, _, role = name.rpartition(".")
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
        if method != "exact" and role == "weight" and isinstance(model.get_submodule(owner), kinds):
            blocks[name] = {"kron": kronecker, "ekfac": ekfac}[method](model, batch, loss, name, form)
    return blocks


def analyze(model, batch, loss, method="exact", form="reduce", names=None, **options):
    """{name: statistics}, and "total", whose H is block-diagonal unless the method is exact."""
    theta = {name: p.detach().flatten() for name, p in _setup(model, batch, names)[3].items()}
    G = {name: g.flatten(1) for name, g in per_example_grads(model, batch, loss, names).items()}
    H = curvature_blocks(model, batch, loss, method, form, names)
    report = {name: statistics(H[name], G[name], theta[name], **options) for name in theta}
    whole = gauss_newton(model, batch, loss, names) if method == "exact" else torch.block_diag(*H.values())
    report["total"] = statistics(whole, torch.cat([*G.values()], 1), torch.cat([*theta.values()]), **options)
    return report
