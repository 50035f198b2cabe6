import subprocess
import sys
from types import SimpleNamespace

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
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=callback, **quiet | options)
    loader = DataLoader(TensorDataset(*sequences()), batch_size=4)
    trainer.fit(task, loader, loader, ckpt_path=checkpoint)
    return trainer


def logs_in(root):
    """The runs' folders, the oldest first."""
    return sorted((root / "runs" / "curv").iterdir(), key=lambda folder: (folder / "log.jsonl").stat().st_mtime_ns)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.05)])
def test_accumulation_clipping_and_validation(tmp_path, precision, tolerance):
    task, callback = Task(), curv.lightning.MonitorCallback()
    fit(task, tmp_path, callback, precision=precision)
    expected = pytest.approx(noise_scale(gradients(LanguageModel(), sequences())), rel=tolerance)
    assert logged(*logs_in(tmp_path), "total/noise_scale") == {0: expected, 1: expected}
    assert callback.monitor.covered_share == 1
    assert not hooks_in(task)


def test_a_checkpoint_resumes_the_window_in_the_trainers_coordinates(tmp_path):
    trainer = fit(Task(), tmp_path, curv.lightning.MonitorCallback(optimizer=True))
    callback = curv.lightning.MonitorCallback(optimizer=True)
    fit(Task(), tmp_path, callback, 4, trainer.checkpoint_callback.best_model_path)
    state = callback.monitor.state_dict()
    assert (state["steps"], len(state["window"]), state["preconditioned"]) == (4, 3, True)
    assert [list(logged(folder, "total/noise_scale")) for folder in logs_in(tmp_path)] == [[1], [2, 3]]
    assert not (tmp_path / "curv").exists()  # it would shadow the package


def test_the_sharpness_and_the_stable_rate_go_to_the_loggers_folder(tmp_path):
    task, callback = Task(), curv.lightning.MonitorCallback(sharpness_every=1)
    fit(task, tmp_path, callback, logger=lightning.pytorch.loggers.CSVLogger(tmp_path))
    folder, first_half = tmp_path / "lightning_logs" / "version_0" / "curv", [part[:4] for part in sequences()]
    exact = curv.curvature(LanguageModel().double(), first_half, F.cross_entropy, kind="hessian").top_eigenvalues(1)
    assert logged(folder, "hessian/sharpness") == dict.fromkeys([0, 1], pytest.approx(exact.item(), rel=0.01))
    assert list(logged(folder, "hessian/max_learning_rate")) == [1]  # Adam has no state before


@pytest.mark.parametrize("strategy", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_strategies_that_hide_the_gradients_are_refused(strategy):
    trainer = SimpleNamespace(strategy=object.__new__(getattr(lightning.pytorch.strategies, strategy)))
    with pytest.raises(curv.CurvError, match=strategy):
        curv.lightning.MonitorCallback().setup(trainer, Task(), "fit")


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
