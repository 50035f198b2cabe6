"""`curv.Monitor` as a callback of the Hugging Face `Trainer`."""

import json
import warnings
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch

from curv._errors import InputError
from curv._logs.folders import new_run_folder
from curv._monitor.callback import checked_options, requires_extra, with_defaults
from curv._monitor.monitor import Monitor
from curv._state.random_state import draws_undone
from curv._tune.hf_trainer import tune_trainer
from curv._tune.result import Tuning

with requires_extra("huggingface"):
    from transformers import TrainerCallback

__all__ = ["MonitorCallback", "tune"]

_PROBE_EXAMPLES = 8


class MonitorCallback(TrainerCallback):
    """Takes `curv.Monitor`'s options. Once training has begun, `monitor` holds the estimates and `rate_advice`.

    `logdir` is `{output_dir}/runs/curv` unless given, and `optimizer=True` stands for the Trainer's own.
    With `analyze_every` and no `probe`, the probe is the first 8 training examples. The state is saved in
    each checkpoint. Each trial of a hyperparameter search gets a folder inside the default one.

    >>> Trainer(model, args, callbacks=[MonitorCallback(analyze_every=500)]).train()  # doctest: +SKIP
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        self.monitor: Monitor | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_train_end(args, state, control)  # the Trainer tells no callback of an exception
        if args.deepspeed:
            raise InputError("DeepSpeed keeps the gradients to itself, so they cannot be monitored.")
        if args.n_gpu > 1:
            self.monitor = None
            warnings.warn(
                f"curv's MonitorCallback is off: the Trainer runs copies of the model on {args.n_gpu} GPUs, with "
                "DataParallel. Start it with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES.",
                stacklevel=2,
            )
            return
        optimizer = parts["optimizer"]
        logdir, scaler = Path(args.output_dir, "runs", "curv"), getattr(optimizer, "scaler", None)
        if state.is_hyper_param_search:
            logdir = new_run_folder(args.output_dir, "trial")
        options = with_defaults(self._options, optimizer, logdir=logdir, scaler=scaler)
        if options.get("analyze_every") and options.get("probe") is None:
            options["probe"] = _first_examples(parts["train_dataloader"]), None
        self.monitor = Monitor(parts["model"], **options)
        self.monitor._continue_at(state.global_step, lambda: _saved_state(args, state), optimizer)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.monitor:
            self.monitor._count_epochs(int(state.epoch or 0) + 1)
            try:
                self.monitor.step()
            except BaseException:
                self.monitor.close()  # the Trainer will not call `on_train_end`
                raise

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not an ExportableState: the Trainer would rebuild the callback from JSON, and lose its options.
        if self.monitor and args.should_save:
            with self.monitor._log.failure_warns("save its state"):
                _state_file(args, state).write_text(json.dumps(self.monitor.state_dict()))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.monitor:
            self.monitor.close()


def _state_file(args: Any, state: Any) -> Path:
    checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
    if state.is_hyper_param_search:  # the Trainer tells no callback of the trial's folder
        states = Path(args.output_dir).glob(f"*/{checkpoint.name}/trainer_state.json")
        wanted = json.loads(json.dumps(state.trial_params))
        own = [file for file in states if json.loads(file.read_bytes())["trial_params"] == wanted]
        checkpoint = max(own, key=lambda file: file.stat().st_mtime_ns).parent if own else checkpoint
    return checkpoint / "curv_monitor.json"


def _saved_state(args: Any, state: Any) -> Any:
    file = _state_file(args, state)
    return file.exists() and json.loads(file.read_bytes())


def _first_examples(loader: Any) -> Any:
    """From the data set, because starting the loader would move its sampler on."""
    dataset: Any = loader.dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
        raise InputError("The training data is a stream, so `analyze_every` needs `probe=(batch, None)`.")
    with draws_undone(torch.device("cpu")):  # a collator may draw masks
        return loader.collate_fn([loader.dataset[index] for index in range(min(_PROBE_EXAMPLES, len(dataset)))])


def tune(trainer: Any, **options: Any) -> Tuning:
    """`curv.tune` with the Trainer's model, data, loss, optimizer, clipping and horizon, unless `options` differ.

    Sizes are whole steps: `per_device_train_batch_size` × `gradient_accumulation_steps` × processes.

    >>> print(curv.huggingface.tune(trainer, seconds=600))  # doctest: +SKIP
    """
    return tune_trainer(trainer, options)
