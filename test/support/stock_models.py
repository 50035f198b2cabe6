"""Hugging Face's standard architectures at a tiny size, and a monitored training loop for them."""

import torch
import transformers

import curv

_ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "num_labels": 3}
_TOKENS = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
STOCK = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**_TOKENS, n_embd=8, n_layer=1, n_head=2)),
    "bert": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**_ENCODER, vocab_size=16)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=16, d_model=8, d_kv=2, d_ff=8, num_layers=1, decoder_start_token_id=0)
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**_ENCODER, image_size=8, patch_size=4)
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3)
    ),
}


def stock_batch(name, examples=6):
    ids, classes = torch.randint(1, 16, (examples, 5)), torch.randint(3, (examples,))
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(examples, 3, 8, 8), "labels": classes}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": classes if name == "bert" else ids}


def train_stock(model, name, autocast=None):
    with curv.Monitor(model, sharpness_every=2) as monitor:
        for _ in range(2):
            model.zero_grad()
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = model(**stock_batch(name)).loss
            loss.backward()
            monitor.step()
    return monitor
