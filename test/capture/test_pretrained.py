"""Pretrained models against a loop of plain backward passes. The transformers keep two of their equal blocks."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from loop import assert_close, gradients, sq_norms
from torch import nn

import curv

TEXTS = ["Curvature bounds the step.", "Noise sets the batch size, more or less.", "Yes."]
RTOL = 1e-3  # float32 through dozens of layers, in two orders of summation


def text_batch(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def next_token_losses(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits[:, :-1].double().mT, targets, reduction="none").sum(1)
    return losses * len(targets) / (targets >= 0).sum()


def assert_like_the_loop(model, batch, loss, losses):
    with torch.random.fork_rng():
        expected = gradients(model, losses())
    assert_close(curv.per_example_grads(model, batch, loss), expected, RTOL)
    # Without the check no wrong rule can hide behind the general route.
    assert_close(curv.per_example_sq_norms(model, batch, loss, check=False), sq_norms(expected), RTOL)


@pytest.mark.parametrize("lora", [False, True])
def test_distilgpt2_with_dropout_and_padding(lora):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2).train()
    batch = text_batch("distilbert/distilgpt2")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False, lora_dropout=0.1)
        model.gradient_checkpointing_enable({"use_reentrant": False})  # the loop needs `autograd.grad`
        model = peft.get_peft_model(model, config)
    assert_like_the_loop(model, batch, None, lambda: next_token_losses(model, batch))
    total = curv.analyze(model, batch, params=None if lora else ["*.wpe.*", "*.h.1.attn.*"]).total
    assert (total.route, total.method) == ("fast", "exact-sampled")


def test_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, batch = transformers.AutoModelForSequenceClassification.from_pretrained(name, n_layers=2), text_batch(name)
    labels = torch.tensor([1, 1, 0])
    assert_like_the_loop(
        model,
        {**batch, "labels": labels},
        None,
        lambda: F.cross_entropy(model(**batch).logits, labels, reduction="none"),
    )
    key_bias = curv.analyze(model, (batch, labels), nn.CrossEntropyLoss(), params="*.layer.0.*.k_lin.bias").total
    assert key_bias.route == "fast"
    assert key_bias.reasons["diversity"] == "the mean gradient is zero"


def test_resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(3, 3, 64, 64), torch.tensor([1, 500, 999])
    assert_like_the_loop(
        model,
        (images, labels),
        nn.CrossEntropyLoss(),
        lambda: F.cross_entropy(model(images).logits, labels, reduction="none"),
    )
