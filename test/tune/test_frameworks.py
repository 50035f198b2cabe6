"""`tune` under a Trainer, in a LightningModule and over ranks."""

import ranks
import torch
from torch import nn

import curv


def regression():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 8)
    return list(zip(x.split(4), x.sum(1, True).split(4), strict=True))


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
    result = curv.huggingface.tune(trainer, steps=20)
    assert (result.own_batch_size, result.own_learning_rate, result.horizon) == (6, 0.02, 50)
    assert result.level < result.branches[0].losses[0] - 0.3
    assert "eval mode" not in str(result)
    assert trainer.optimizer is None
    assert not model.training


def test_lightning_module():
    import lightning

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
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    module = Module()
    found = curv.tune(module, regression(), steps=20)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    plain = curv.tune(module.layer, regression(), nn.MSELoss(), optimizer=optimizer, steps=20)
    assert found.branches[:5] == plain.branches[:5]


def shared(rank, world_size):
    model, steps = nn.parallel.DistributedDataParallel(nn.Linear(8, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))

    def step(batch, fail=False):
        if fail and len(steps) > 5:
            raise ZeroDivisionError
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    options = {"optimizer": optimizer, "steps": 20}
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
