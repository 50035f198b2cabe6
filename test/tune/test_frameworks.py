"""`tune` under a Trainer, in a LightningModule and over ranks."""

import pytest
import ranks
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import curv


def regression():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 8)
    return list(zip(x.split(4), x.sum(1, True).split(4), strict=True))


def rates_of(optimizer):
    """A list that gains the rate of each step."""
    rates = []
    optimizer.register_step_post_hook(lambda stepped, *_: rates.append(stepped.param_groups[0]["lr"]))
    return rates


def test_trainer(tmp_path):
    import transformers

    def collate(rows):
        tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}

    config = transformers.GPT2Config(vocab_size=12, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config).eval()
    rows = [{"input_ids": (torch.arange(3 + index % 5) + index) % 11 + 1} for index in range(9)]
    args = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=2, num_train_epochs=25, learning_rate=0.02
    )
    trainer = transformers.Trainer(model, args, data_collator=collate, train_dataset=rows)
    args.warmup_steps = 20
    with register_optimizer_step_post_hook(lambda stepped, *_: rates.append(stepped.param_groups[0]["lr"])):
        rates = []
        result = curv.huggingface.tune(trainer, steps=20, sizes=[6])
    assert rates[:5] == pytest.approx([0.02 * share for share in (5 / 20, 15 / 20, 25 / 30, 15 / 30, 5 / 30)])
    assert (result.own_batch_size, result.own_learning_rate, result.horizon) == (6, 0.02, 50)
    assert result.level < result.branches[0].losses[0] - 0.3
    assert "eval mode" not in str(result)
    assert trainer.optimizer is trainer.lr_scheduler is None
    assert not model.training


@pytest.mark.parametrize(
    ("configured", "every"),
    [
        (lambda optimizer, scheduler: ([optimizer], [scheduler]), 16),
        (lambda optimizer, scheduler: {"optimizer": optimizer, "lr_scheduler": scheduler}, 16),
        (lambda o, s: [{"optimizer": o, "lr_scheduler": {"scheduler": s, "interval": "step", "frequency": 20}}], 20),
    ],
)
def test_lightning_module(configured, every):
    import lightning
    from lightning.pytorch.trainer.states import TrainerStatus

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 1)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.mse_loss(self.layer(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return configured(optimizer, lr_scheduler.StepLR(optimizer, 1, 0.5))

    def halving(fraction):
        return 0.5 ** int(fraction * 80 / every)

    module = Module()
    module.trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", logger=False)
    module.log = lambda *_: None
    found = curv.tune(module, regression(), sizes=[4])
    options = {"optimizer": torch.optim.SGD(module.parameters(), 0.1), "schedule": halving, "horizon": 80}
    plain = curv.tune(module.layer, regression(), nn.MSELoss(), sizes=[4], **options)
    assert (found.horizon, found.branches) == (80, plain.branches)

    # After a run, its scheduler is spent, and the advice is for a new run.
    optimizer = torch.optim.SGD(module.parameters(), 1e-6)
    module.trainer.strategy.optimizers, module.trainer.state.status = [optimizer], TrainerStatus.FINISHED
    assert curv.tune(module, regression(), sizes=[4]).branches == plain.branches


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 110, cycle_momentum=False),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 80)], [30]),
    ],
)
def test_a_scheduler_is_read_from_where_it_stands_and_left_there(make):
    def train(steps):
        for _ in range(steps):
            optimizer.step(), scheduler.step()

    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = make(optimizer)
    train(10)
    rates = rates_of(optimizer)
    options = {"optimizer": optimizer, "schedule": scheduler, "horizon": 100, "steps": 40, "sizes": [4]}
    assert curv.tune(model, regression(), nn.MSELoss(), **options).own_learning_rate == 0.1
    train(100)
    assert rates[:10] == pytest.approx(rates[-95::10])


def test_a_scheduler_that_follows_a_metric_is_refused():
    model = nn.Linear(8, 1)
    scheduler = lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(curv.CurvError, match="depend on the run"):
        curv.tune(model, regression(), nn.MSELoss(), optimizer=scheduler.optimizer, schedule=scheduler)


def shared(rank, world_size):
    model, steps = nn.parallel.DistributedDataParallel(nn.Linear(8, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))

    def step(batch, fail=False):
        if fail and len(steps) > 5:
            raise ZeroDivisionError
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    options = {"optimizer": optimizer, "steps": 20, "sizes": [16]}
    together = curv.tune(model, regression(), training_step=step, **options)
    mine = len(steps)
    alone = curv.tune(model, regression(), training_step=step, batch_size=8, distributed=False, **options)
    steps.clear()
    error = ranks.caught(lambda: curv.tune(model, regression(), training_step=lambda b: step(b, rank), **options))
    return together, alone, mine, error


def test_ranks_share_the_branches():
    (together, alone, first, error), (other, _, second, own_error) = ranks.run(shared)
    assert together == other
    assert (together.own_batch_size, together.branches[0]) == (8, alone.branches[0])
    assert max(first, second) < 0.8 * (first + second)
    assert "Rank 1 failed" in str(error)
    assert isinstance(own_error, ZeroDivisionError)
