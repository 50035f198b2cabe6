"""Per-example norms and gradients beside Opacus, BackPACK and torch.func, as ratios to one plain pass.

python benchmarks/per_example.py [--workloads mlp cnn lm] [--tasks norms grads] [--only NAME ...] [--memory]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import torch
from paired import paired, peak_bytes
from torch import Tensor, nn
from workloads import WORKLOADS, Workload

import curv

Job = Callable[[], object]


def plain(workload: Workload) -> Job:
    model, (inputs, targets), loss = workload

    def job() -> None:
        loss(model(inputs), targets).backward()
        model.zero_grad()

    return job


def ours(function: Callable[..., object], workload: Workload, **options: bool) -> Job:
    return partial(function, *workload, **options)


def first_call(workload: Workload) -> Job:
    """A new container is a model that curv has not yet tried or checked."""
    model, batch, loss = workload
    return lambda: curv.per_example_sq_norms(nn.Sequential(model), batch, loss)


def total(norms: list[Tensor]) -> Tensor:
    return torch.stack(norms).sum(0)


def opacus(workload: Workload, ghost: bool, norms: bool = True) -> Job:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping

    model, (inputs, targets), loss = workload
    wrapped = GradSampleModuleFastGradientClipping(model) if ghost else GradSampleModule(model)

    def job() -> object:
        loss(wrapped(inputs), targets).backward()
        if ghost:
            result = wrapped.get_norm_sample().square()
        else:
            result = [parameter.grad_sample for parameter in model.parameters()]
            result = total([rows.flatten(1).norm(dim=1).square() for rows in result]) if norms else result
        wrapped.zero_grad(set_to_none=True)
        return result

    return job


def backpack(workload: Workload, norms: bool = True) -> Job:
    import backpack

    model, (inputs, targets), loss = workload
    # BackPACK has no rule for LayerNorm, so it leaves those parameters out.
    layers = [backpack.extend(m) for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding)]
    extension = backpack.extensions.BatchL2Grad if norms else backpack.extensions.BatchGrad
    if norms:  # nor has it norms for Embedding
        layers = [layer for layer in layers if not isinstance(layer, nn.Embedding)]

    def job() -> object:
        value = loss(model(inputs), targets)
        with backpack.backpack(extension()):
            value.backward()
        model.zero_grad()
        field = "batch_l2" if norms else "grad_batch"
        result = [vars(parameter).pop(field) for layer in layers for parameter in layer.parameters()]
        return total(result) * len(inputs) ** 2 if norms else result

    return job


def torch_func(workload: Workload, norms: bool = True) -> Job:
    model, (inputs, targets), loss = workload
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def one_loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss(torch.func.functional_call(model, parameters, (x[None],)), y[None])

    def job() -> object:
        grads = torch.func.vmap(torch.func.grad(one_loss), (None, 0, 0))(parameters, inputs, targets)
        return total([rows.flatten(1).norm(dim=1).square() for rows in grads.values()]) if norms else grads

    return job


TASKS: dict[str, dict[str, Callable[[Workload], Job]]] = {
    "norms": {
        "plain": plain,
        "curv": partial(ours, curv.per_example_sq_norms),
        "curv-first-call": first_call,
        "curv-unchecked": partial(ours, curv.per_example_sq_norms, check=False),
        "opacus-ghost": partial(opacus, ghost=True),
        "opacus-hooks": partial(opacus, ghost=False),
        "backpack": backpack,
        "torch.func": torch_func,
    },
    "grads": {
        "plain": plain,
        "curv": partial(ours, curv.per_example_grads),
        "opacus-hooks": partial(opacus, ghost=False, norms=False),
        "backpack": partial(backpack, norms=False),
        "torch.func": partial(torch_func, norms=False),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--only", nargs="+", choices=list(TASKS["norms"]), default=list(TASKS["norms"]))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--memory", action="store_true", help="also show the peak of tensor memory")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for task in args.tasks:
        for workload in args.workloads:
            chosen = {name: make for name, make in TASKS[task].items() if name in ("plain", *args.only)}
            jobs = {name: make(WORKLOADS[workload]()) for name, make in chosen.items()}
            print(f"{task}, {workload}")
            reference = total(list(curv.per_example_sq_norms(*WORKLOADS[workload](), check=False).values()))
            for name, timing in paired(jobs, args.rounds).items():
                line = f"  {name:16} {timing}"
                if args.memory:
                    line += f"  peak {peak_bytes(jobs[name]) / 1e6:.0f} MB"
                if task == "norms" and not name.startswith(("plain", "curv")):
                    line += f"  differs from curv by {float((jobs[name]() / reference - 1).abs().max()):.0e}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
