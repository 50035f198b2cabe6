"""Tunes a LoRA fine-tune of a language model, and trains with the advised rate and its neighbours. It resumes."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tune_sweep import AVERAGING, WARM_UP, load_result, save_result
from tune_tasks import read_text

import curv
from curv_experiments.command_line import Parser, number, one_line_errors


def batches(rows: Tensor, size: int) -> list[dict[str, Tensor]]:
    return [{"input_ids": tokens, "labels": tokens} for tokens in rows.split(size)]


def adamw(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], rate)


def loss_after(model: nn.Module, rate: float, train: list[Any], held_out: list[Any]) -> float:
    """On held-out text, at averaged weights and without dropout. The adapters are put back."""
    optimizer = adamw(model.train(), rate)
    weights = [parameter.data for parameter in optimizer.param_groups[0]["params"]]
    found, average = ([weight.clone() for weight in weights] for _ in range(2))
    torch.manual_seed(1)
    for step, batch in enumerate(train, 1):
        optimizer.param_groups[0]["lr"] = rate * min(step / WARM_UP, 1)
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        get_ema_multi_avg_fn(1 - AVERAGING / (step + AVERAGING - 1))(average, weights, step)
    for weight, mean in zip(weights, average, strict=True):
        weight.copy_(mean)
    with torch.no_grad():
        loss = sum(model.eval()(**batch).loss.item() for batch in held_out) / len(held_out)
    for weight, start in zip(weights, found, strict=True):
        weight.copy_(start)
    return loss


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--batch-size", type=number(int, 1), default=2, help="sequences of 16 tokens")
    parser.add_argument("--steps", type=number(int, 20), default=20, help="of a branch; the checks take 4 times more")
    parser.add_argument("--out", type=Path, default=Path("runs/tune-lora"), help="where finished runs are kept")
    flags = parser.parse_args(arguments)

    text = read_text(flags.text, 100_000)[:1_000_000]

    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(flags.model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, 16, 16)
    held_out, checked, tuned = rows[torch.randperm(len(rows))].tensor_split([128, len(rows) // 2])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(flags.model), LoraConfig(fan_in_fan_out=True)).train()

    saved = flags.out / "tuning.json"
    if not saved.exists():
        data = batches(tuned, flags.batch_size)
        optimizer = adamw(model, 1e-3)
        curv.tune(model, data, optimizer=optimizer, steps=flags.steps, horizon=4 * flags.steps, clip=1.0).save(saved)
    print(result := curv.load_tuning(saved), flush=True)
    for cost in (cost for cost in result.sizes if cost.batch_size == result.batch_size):
        train = list(islice(batches(checked, cost.batch_size), round(cost.steps)))
        for factor in (1, 2, 0.5, 4, 0.25):
            rate, file = factor * cost.learning_rate, flags.out / f"rate-times-{factor}.json"
            if not file.exists():
                save_result(file, "loss", loss_after(model, rate, train, batches(held_out, 16)))
            print(f"{factor} × the advised rate, {len(train)} steps: {load_result(file, 'loss'):.4f}", flush=True)


if __name__ == "__main__":
    main()
