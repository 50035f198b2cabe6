import subprocess
import sys

import lightning
import pytest
import torch
import torch.nn.functional as F
from monitored import LanguageModel, gradients, hooks_in, logged, noise_scale, sequences
from torch.utils.data import DataLoader, TensorDataset

import curv

pytestmark = pytest.mark.filterwarnings("ignore", "error:curv.Monitor")


class Task(lightning.LightningModule):
    """Like many, it has no `forward`."""

    def __init__(self, fail=False):
        super().__init__()
        self.network, self.fail = LanguageModel(), fail

    def training_step(self, batch, index):
        return F.cross_entropy(self.network(batch[0]), batch[1][: -1 if self.fail else None])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0)


def fit(task, folder, callback, steps=2, checkpoint=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options |= {"max_steps": steps, "accumulate_grad_batches": 2, "gradient_clip_val": 1e-3}
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=callback, **quiet, **options)
    loader = DataLoader(TensorDataset(*sequences()), batch_size=4)
    trainer.fit(task, loader, loader, ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.05)])
def test_accumulation_clipping_and_validation(tmp_path, precision, tolerance):
    task, callback = Task(), curv.lightning.MonitorCallback()
    fit(task, tmp_path, callback, precision=precision)
    expected = pytest.approx(noise_scale(gradients(LanguageModel(), sequences())), rel=tolerance)
    assert logged(tmp_path / "curv", "total/noise_scale") == {0: expected, 1: expected}
    assert callback.monitor.covered_share == 1
    assert not hooks_in(task)


def test_a_checkpoint_resumes_the_window_in_the_trainers_coordinates(tmp_path):
    trainer = fit(Task(), tmp_path, curv.lightning.MonitorCallback(optimizer=True))
    callback = curv.lightning.MonitorCallback(optimizer=True)
    fit(Task(), tmp_path, callback, 4, trainer.checkpoint_callback.best_model_path)
    state = callback.monitor.state_dict()
    assert (state["steps"], len(state["window"]), state["preconditioned"]) == (4, 3, True)
    assert list(logged(tmp_path / "curv", "total/noise_scale")) == [1, 2, 3]


def test_an_exception_removes_the_hooks(tmp_path):
    task = Task(fail=True)
    with pytest.raises(ValueError, match="batch_size"):
        fit(task, tmp_path, curv.lightning.MonitorCallback(), num_sanity_val_steps=0)
    assert not hooks_in(task)


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(curv.CurvError, match="log_dir"):
        curv.lightning.MonitorCallback(log_dir="a")


def test_a_missing_extra_gives_the_install_command():
    script = """
import sys, curv
sys.modules.update(lightning=None, transformers=None)
for name in ("lightning", "huggingface"):
    try:
        getattr(curv, name)
    except ImportError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert 'pip install ".[lightning]"' in printed and 'pip install ".[huggingface]"' in printed
