"""The peak tensor memory of `influence`, `example_scores` and `compare_gradients`, over their `memory_limit`.

python benchmarks/influence_memory.py [MODEL ...] [--limits MB ...]

The data comes from a DataLoader, and the peak leaves out its dataset and the model. Near the lowest limit that
a call accepts, it makes many small passes, and the profiler's record of them can take gigabytes.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from paired import peak_bytes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._errors import MemoryLimitError


def mlp() -> tuple[nn.Module, Tensor, Tensor]:
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, torch.randn(512, 256), torch.randint(10, (512,))


def cnn() -> tuple[nn.Module, Tensor, Tensor]:
    convolutions = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 20))
    return model, torch.randn(400, 3, 24, 24), torch.randint(20, (400,))


def tokens() -> tuple[nn.Module, Tensor, Tensor]:
    model = nn.Sequential(nn.Embedding(300, 64), nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 300))
    return model, *torch.randint(300, (2, 128, 16))


MODELS = {"mlp": mlp, "cnn": cnn, "tokens": tokens}


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--limits", type=float, nargs="+", default=[16, 25, 100], help="in MB")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Call |", *(f"{limit:g} MB |" for limit in flags.limits))
    print("| --- " * (2 + len(flags.limits)) + "|")
    for name in flags.models:
        torch.manual_seed(0)
        model, x, y = MODELS[name]()
        data = DataLoader(TensorDataset(x, y), len(x) // 2)
        for call in (
            partial(curv.influence, model, data, loss, query=(x[:16], y[:16])),
            partial(curv.example_scores, model, data, loss),
            partial(curv.compare_gradients, model, {"a": data, "b": data}, loss),
        ):
            cells = []
            for limit in flags.limits:
                try:
                    cells.append(f"{peak_bytes(partial(call, memory_limit=limit * 1e6)) / limit / 1e6:.2f} |")
                except MemoryLimitError:
                    cells.append("refused |")
            print(f"| `{name}` | `{call.func.__name__}` |", *cells, flush=True)


if __name__ == "__main__":
    main()
