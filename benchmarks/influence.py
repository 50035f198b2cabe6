"""`curv.influence` beside kronfluence: CPU time on one thread, and agreement with retraining.

pip install --no-deps kronfluence==1.0.1
python benchmarks/influence.py mlp cnn distilgpt2 --texts FOLDER

Agreement is the linear datamodeling score (Park et al. 2023). Models are retrained on random halves of the data. For
each query, Spearman's correlation compares their losses with what the summed influences of each half predict.
"""

import argparse
import copy
import logging
import tempfile
import time
from pathlib import Path

import kronfluence
import torch
from fashion import FOLDER
from influence_tasks import TASKS, Task, logits_of, loss
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import curv


def by_curv(task: Task, model: nn.Module, seed: int) -> tuple[Tensor, float]:
    """The influences, and the CPU seconds."""
    data, queries = (DataLoader(TensorDataset(*each), task.batch_size) for each in (task.train, task.queries))
    start = time.process_time()
    return curv.influence(model, data, loss, query=queries, seed=seed), time.process_time() - start


class _KronfluenceTask(kronfluence.Task):
    def __init__(self, modules: list[str]) -> None:
        self._modules = modules

    def compute_train_loss(self, batch: list[Tensor], model: nn.Module, sample: bool = False) -> Tensor:
        logits, targets = logits_of(model, batch[0]), batch[1]
        if sample:
            targets = torch.multinomial(logits.detach().flatten(0, -2).softmax(1), 1)
        return loss(logits, targets, "sum")

    def compute_measurement(self, batch: list[Tensor], model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self._modules


def for_kronfluence(model: nn.Module) -> tuple[nn.Module, _KronfluenceTask]:
    """A wrapped copy of the model, with Linear layers for Hugging Face's `Conv1D`, which kronfluence does not take."""
    model = copy.deepcopy(model)
    names = [name for name, layer in model.named_modules() if any(p.requires_grad for p in layer.parameters(False))]
    for name in names:
        if type(layer := model.get_submodule(name)).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    described = _KronfluenceTask(names)
    return kronfluence.prepare_model(model, described), described


def by_kronfluence(task: Task, prepared: tuple[nn.Module, _KronfluenceTask]) -> tuple[dict[str, Tensor], float]:
    """The influences with its default damping and with its heuristic one, and the CPU seconds for the first."""
    data, queries, start = TensorDataset(*task.train), TensorDataset(*task.queries), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"log_level": logging.ERROR, "disable_tqdm": True}
        analyzer = kronfluence.Analyzer("run", *prepared, cpu=True, output_dir=folder, **quiet)
        analyzer.fit_all_factors("ekfac", data, task.batch_size)

        def scores(name: str, **options: None) -> Tensor:
            sizes = {"per_device_query_batch_size": len(queries), "per_device_train_batch_size": task.batch_size}
            arguments = kronfluence.ScoreArguments(**options)
            analyzer.compute_pairwise_scores(name, "ekfac", queries, data, score_args=arguments, **sizes)
            return analyzer.load_pairwise_scores(name)["all_modules"]

        default, seconds = scores("default"), time.process_time() - start
        return {"kronfluence": default, "damped": scores("damped", damping_factor=None)}, seconds


def retrained(task: Task, path: Path) -> tuple[Tensor, Tensor]:
    """Which examples each half holds, (subsets, examples), and the queries' losses after it. `path` caches both."""
    if not path.exists():
        torch.manual_seed(1)
        count = len(task.train[0])
        halves = torch.stack([torch.randperm(count) < count // 2 for _ in range(task.subsets)])
        losses = torch.stack([task.query_losses(task.trained(half.nonzero()[:, 0])).detach() for half in halves])
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((halves, losses), path)
    return torch.load(path, weights_only=True)


def agreements(influences: Tensor, halves: Tensor, losses: Tensor) -> Tensor:
    """The score of each query."""
    predicted = -influences @ halves.T.to(influences.dtype)
    return torch.tensor([spearmanr(guess, actual).statistic for guess, actual in zip(predicted, losses.T, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--images", type=Path, default=FOLDER)
    parser.add_argument("--texts", type=Path, default=Path("sotu"), help="a folder of .txt files, for distilgpt2")
    parser.add_argument("--cache", type=Path, default=Path("runs/influence"), help="for the retrained losses")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | curv | kronfluence | Ratio | curv's agreement | kronfluence's | With `damping_factor=None` |")
    print("| --- " * 7 + "|")
    for name in flags.tasks:
        task = TASKS[name](flags.images, flags.texts)
        truth = retrained(task, flags.cache / f"{name}.pt")
        torch.manual_seed(0)
        model = task.trained(torch.arange(len(task.train[0])))
        prepared, seconds, scores = for_kronfluence(model), [], []
        for seed in range(flags.rounds):
            theirs, their_seconds = by_kronfluence(task, prepared)
            ours, our_seconds = by_curv(task, model, seed)
            seconds.append([our_seconds, their_seconds, our_seconds / their_seconds])
            scores.append(torch.stack([agreements(each, *truth) for each in (ours, *theirs.values())]))
        times = "{:.1f} s | {:.1f} s | {:.2f}".format(*torch.tensor(seconds).quantile(0.5, 0).tolist())
        cells = (f"{each.mean():.2f} ± {each.std() / len(each) ** 0.5:.2f}" for each in torch.stack(scores).mean(0))
        print(f"| `{name}` | {times} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
