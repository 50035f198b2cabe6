"""Write golden/cases/*.json from the naive oracle. It never imports curv.

A case that exists keeps its inputs, so rerunning changes a file only if the oracle has changed.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "support"))

import oracle
from problems import frozen_problem, mlp

# name: (layer widths, examples, distinct examples, loss)
CASES = {
    "deep_relu_few_rows": ([5, 6, 6, 6, 3], 4, 4, "CrossEntropy"),
    "deep_relu_many_rows": ([3, 4, 4, 3], 40, 40, "CrossEntropy"),
    "deep_relu_least_squares": ([4, 5, 5, 2], 9, 9, "LeastSquares"),
    "rank_deficient_repeated_inputs": ([4, 5, 3], 18, 3, "CrossEntropy"),
    "rank_deficient_bottleneck": ([4, 1, 5, 4], 12, 12, "LeastSquares"),
}


def draw(widths: list[int], n: int, distinct: int, loss: str) -> dict[str, Any]:
    torch.manual_seed(2)
    # Positive biases keep most units alive, and three decimals keep the files short.
    parameters = {
        name: (torch.randn_like(p) * 0.7 if p.ndim == 2 else torch.rand_like(p)).round(decimals=3).tolist()
        for name, p in mlp(widths).named_parameters()
    }
    inputs = torch.randn(distinct, widths[0]).double().round(decimals=3).repeat(n // distinct, 1)
    labels, values = torch.randint(widths[-1], (n,)), torch.randn(n, widths[-1]).double().round(decimals=3)
    return {
        "widths": widths,
        "loss": loss,
        "parameters": parameters,
        "inputs": inputs.tolist(),
        "targets": (labels if loss == "CrossEntropy" else values).tolist(),
    }


def rounded(block: dict[str, Any]) -> dict[str, Any]:
    """Twelve digits, and spectra without their zeros."""
    spectra = {name: s[s > 1e-12 * s[0]].tolist() for name, s in block.pop("spectra").items()}
    return {name: float(f"{value:.12g}") for name, value in block.items()} | {
        "spectra": {name: [float(f"{value:.12g}") for value in s] for name, s in spectra.items()}
    }


def expected(case: dict[str, Any], method: str) -> dict[str, Any]:
    problem = frozen_problem(case)
    report = oracle.analyze(*problem, method)
    for name in case["parameters"]:
        report[name] |= oracle.layer_statistics(*problem, name)
    return {name: rounded(block) for name, block in report.items()}


def one_key_a_line(mapping: dict[str, Any]) -> str:
    lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in mapping.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def main() -> None:
    for name, recipe in CASES.items():
        path = Path(__file__).with_name("cases") / f"{name}.json"
        case = json.loads(path.read_text())["case"] if path.exists() else draw(*recipe)
        parts = {"case": case} | {method: expected(case, method) for method in ("exact", "kron")}
        path.parent.mkdir(exist_ok=True)
        body = ",\n".join(f'"{key}": {one_key_a_line(part)}' for key, part in parts.items())
        path.write_text("{" + body + "}\n")
        print(path)


if __name__ == "__main__":
    main()
