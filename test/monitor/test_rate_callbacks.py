"""Both callbacks advise on the rate of the framework's own optimizer."""

import os
from unittest import mock

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from monitored import logged
from torch.utils.data import DataLoader

import curv

pytestmark = pytest.mark.filterwarnings("ignore", "error:curv.Monitor")

STEPS, BATCH, RATE = 260, 4, 0.1


class Regression(lightning.LightningModule):
    """Its best weights are zero, and its rate is far above the best."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 1)
        torch.nn.init.ones_(self.layer.weight)

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.layer(x), labels)}

    def training_step(self, batch, index):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE)


def with_lightning(rows, folder):
    callback = curv.lightning.MonitorCallback(every=1000, logdir=folder)
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, gradient_clip_val=1, callbacks=callback, **quiet)
    trainer.fit(Regression(), DataLoader(rows, BATCH))
    return callback.monitor


def with_trainer(rows, folder):
    callback = curv.huggingface.MonitorCallback(every=1000, logdir=folder)
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    options = {"per_device_train_batch_size": BATCH, "learning_rate": RATE, "lr_scheduler_type": "constant"}
    with mock.patch.dict(os.environ):
        arguments = transformers.TrainingArguments(str(folder), max_steps=STEPS, **options, **quiet)
        transformers.Trainer(Regression(), arguments, train_dataset=rows, callbacks=[callback]).train()
    return callback.monitor


def examples(count):
    table = torch.randn(count, 9, generator=torch.Generator().manual_seed(0))
    return [{"x": row[:8], "labels": row[8:]} for row in table]


@pytest.mark.parametrize("fit", [with_lightning, with_trainer])
def test_the_advice_and_its_curves(tmp_path, fit):
    advice = fit(examples(STEPS * BATCH), tmp_path).rate_advice
    assert advice.factor < 1 and advice.noise_loss > 0.05
    assert len(logged(tmp_path, "rate/factor")) > 5


@pytest.mark.parametrize("fit", [with_lightning, with_trainer])
def test_repeated_data_is_counted(tmp_path, fit):
    assert "after 52 passes" in fit(examples(5 * BATCH), tmp_path).rate_advice.text
