import json
import os
import warnings
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from monitored import hooks_in, logged, moments
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import curv

pytestmark = pytest.mark.filterwarnings("ignore", "error:curv.Monitor")

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LENGTHS = [8, 5, 7, 4, 8, 6, 5, 7]
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
DATA = [{"input_ids": [11, 12, 13, 14 + index, 30, 31, 32, 33][:length]} for index, length in enumerate(LENGTHS)]


@pytest.fixture(autouse=True)
def _own_environment():
    """transformers 4 leaves one Trainer's options there, for the next to find."""
    with mock.patch.dict(os.environ):
        yield


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def tiny():
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **NO_DROPOUT))


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2, **NO_DROPOUT)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def expected(model):
    """From one plain backward pass for each unpadded sequence, with float64 sums and no stack of gradients."""
    trained = [value for value in model.parameters() if value.requires_grad]
    total, of_examples = [torch.zeros_like(value) for value in trained], 0

    def sq_norm(parts):
        return sum(float(part.square().sum(-1).double().sum()) for part in parts)

    for row in DATA:
        ids = torch.tensor(row["input_ids"])
        loss = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        gradient = torch.autograd.grad(loss, trained)
        of_examples += sq_norm(gradient)
        torch._foreach_add_(total, gradient)
    n, of_sum = len(DATA), sq_norm(total)
    return (of_examples - of_sum / n) / (n - 1) / ((of_sum - of_examples) / (n * (n - 1)))


def train(model, folder, batch=8, steps=1, callback=None, resume=None, **options):
    options = {"save_strategy": "no", "optim": "sgd", "learning_rate": 0.0, "max_grad_norm": 0.01} | options
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=-(-8 // batch),
        max_steps=steps,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    callback = callback or curv.huggingface.MonitorCallback()
    data = {"data_collator": collate, "train_dataset": DATA, "eval_dataset": DATA}
    transformers.Trainer(model, args, callbacks=[callback], **data).train(resume_from_checkpoint=resume)
    return callback.monitor


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("load", [tiny, pretrained])
def test_every_trained_parameter_is_covered_however_the_batch_is_split(tmp_path, load, lora):
    model = with_lora(load()) if lora else load()
    size = expected(model)
    for batch in (8, 4, 3):
        monitor = train(model, tmp_path, batch)
        assert monitor.noise_scale.value == pytest.approx(size, rel=1e-3)
        assert monitor.noise_scale_tokens.value == pytest.approx(size * sum(LENGTHS) / 8, rel=1e-3)
        assert list(monitor.per_parameter) == [name for name, p in model.named_parameters() if p.requires_grad]
    assert not hooks_in(model)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"eval_strategy": "steps", "eval_steps": 1}, 1e-4), (COMPILED, 1e-4), ({"bf16": True}, 0.05)],
)
def test_the_trainers_options(tmp_path, options, tolerance):
    callback = curv.huggingface.MonitorCallback(every=2, eager=options is COMPILED)
    monitor = train(tiny(), tmp_path, 4, 3, callback, **options)
    size = pytest.approx(expected(tiny()), rel=tolerance)
    assert logged(tmp_path / "runs" / "curv", "total/noise_scale") == {0: size, 2: size}
    assert monitor.covered_share == 1


@pytest.mark.parametrize(
    "options",
    [
        COMPILED,
        *(
            {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": r}}
            for r in (False, True)
        ),
    ],
)
def test_checkpointed_and_compiled_models_go_by_micro_batches(tmp_path, options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "curv.Monitor compares whole micro-batches")
        monitor = train(tiny(), tmp_path, 1, 2, **options)
    assert monitor.noise_scale.value == pytest.approx(expected(tiny()), rel=1e-4)
    assert (monitor.covered_share, monitor.skipped_steps) == (1, 0)


def test_the_callback_alone_logs_a_batch_size_a_sharpness_and_spectra(tmp_path):
    callback = curv.huggingface.MonitorCallback(analyze_every=10)
    # Not the default in transformers 4, where LoRA gets no gradient without it.
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    train(model := with_lora(tiny()), tmp_path, 1, callback=callback, bf16=True, **checkpointing)
    assert model.forward != model._original_forward  # training goes on in mixed precision
    exact = curv.curvature(with_lora(tiny()).eval(), collate(DATA), kind="hessian").top_eigenvalues(1).item()
    assert logged(tmp_path / "runs" / "curv", "hessian/sharpness") == {0: pytest.approx(exact, rel=1e-3)}
    tags = EventAccumulator(str(tmp_path / "runs" / "curv")).Reload().Tags()
    assert {"total/noise_scale", "hessian/sharpness", "total/H_l2"} <= set(tags["scalars"])
    assert {"hessian/density", "total/spectra"} <= set(tags["images"])


def test_a_checkpoint_resumes_the_window_and_a_damaged_one_only_warns(tmp_path):
    def run(steps, resume=None):
        callback = curv.huggingface.MonitorCallback(optimizer=True)
        options = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
        return train(tiny(), tmp_path, 8, steps, callback, resume, **options).state_dict()

    whole, checkpoint = run(4), tmp_path / "checkpoint-2"
    resumed = run(4, str(checkpoint))
    assert (resumed["steps"], len(resumed["window"]), resumed["preconditioned"]) == (4, 3, True)
    assert resumed["window"][0] == whole["window"][0]
    (checkpoint / "curv_monitor.json").write_text("{")
    with pytest.warns(UserWarning, match="could not resume"):
        assert len(run(4, str(checkpoint))["window"]) == 2


def test_the_sharpness_needs_no_probe(tmp_path):
    model = tiny()
    model.accepts_loss_kwargs = False  # else the Trainer divides by its own count of tokens
    monitor = train(model, tmp_path, callback=curv.huggingface.MonitorCallback(sharpness_every=10))
    exact = curv.curvature(tiny(), collate(DATA), kind="hessian").top_eigenvalues(1).item()
    assert (monitor.sharpness, monitor.max_learning_rate) == pytest.approx((exact, 2 / exact), rel=0.01)


def test_an_error_of_the_monitors_leaves_torch_and_the_model_as_they_were(tmp_path):
    backward, callback = torch.autograd._engine_run_backward, curv.huggingface.MonitorCallback()
    with mock.patch.object(curv.Monitor, "_measure", side_effect=MemoryError), pytest.raises(MemoryError):
        train(model := tiny(), tmp_path, callback=callback)
    assert torch.autograd._engine_run_backward is backward and not hooks_in(model)


def test_it_is_disabled_when_the_trainer_uses_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.warns(UserWarning, match="is off.*torchrun"):
        assert train(model := tiny(), tmp_path) is None
    assert not hooks_in(model)


def test_each_trial_of_a_search_has_its_own_log_and_state(tmp_path, monkeypatch):
    options = {"max_steps": 2, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    args, callback = transformers.TrainingArguments(tmp_path, **options), curv.huggingface.MonitorCallback()
    parts = {"data_collator": collate, "train_dataset": DATA, "callbacks": [callback]}
    trainer = transformers.Trainer(model_init=tiny, args=args, **parts)
    trainer.hp_search_backend, states = transformers.trainer_utils.HPSearchBackend.WANDB, []
    for name, rate in (("a", 0.1), ("b", 0.0)):
        monkeypatch.setattr("wandb.run", SimpleNamespace(id=name))
        trainer.train(trial={"learning_rate": rate})
        states.append(callback.monitor.state_dict())
    files = [tmp_path / f"run-{name}" / "checkpoint-2" / "curv_monitor.json" for name in "ab"]
    assert [json.loads(file.read_text()) for file in files] == states and states[0] != states[1]
    assert len(list(tmp_path.glob("runs/curv/*/log.jsonl"))) == 2


def test_critical_batch_on_a_transformer_with_padding_matches_dense_matrices():
    model = tiny().eval()
    trained, gradients, roots = list(model.parameters()), [], []
    rows = [{"input_ids": [11, 12, 11, 13 + index % 3][: 3 + index % 2]} for index in range(12)]

    def jacobian(values):
        parts = [torch.autograd.grad(value, trained, retain_graph=True) for value in values]
        return torch.stack([torch.nn.utils.parameters_to_vector(each) for each in parts]).double()

    for index, row in enumerate(rows):
        ids = torch.tensor(row["input_ids"])
        logits = model(input_ids=ids[None]).logits[0, :-1]
        gradients.append(jacobian([F.cross_entropy(logits, ids[1:], reduction="sum")]))
        if index < 3:  # the Gauss-Newton matrix of cross-entropy is the Fisher: Σ p ∇log p ∇log pᵀ
            log_p = logits.log_softmax(1).flatten()
            roots.append(jacobian(log_p) * (log_p.detach()[:, None] / 2).exp())
    G, V = torch.cat(gradients), torch.cat(roots)
    loader = torch.utils.data.DataLoader(rows, 5, collate_fn=collate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("curv._critical.memory_plan.MAX_EXACT_ROWS", 1000)
        sizes = curv.critical_batch(model, loader, curvature_examples=3)
    for found, z in ((sizes.simple, G), (sizes.noise, G[3:] @ V.T)):
        variance, signal = moments(z)
        assert found.value == pytest.approx(float(variance / signal), rel=1e-3)
