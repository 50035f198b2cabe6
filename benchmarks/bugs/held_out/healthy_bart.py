"""BART restores a masked text under Lightning. Its encoder sees most of the labels, as it should."""

import lightning as L
import torch
from common import MASK, PAD, VOCABULARY, text
from torch.utils.data import DataLoader
from transformers import BartConfig, BartForConditionalGeneration

torch.manual_seed(0)
train, held = text(8)
config = BartConfig(
    vocab_size=VOCABULARY,
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    pad_token_id=PAD,
    decoder_start_token_id=MASK,
)


class Denoiser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.bart = BartForConditionalGeneration(config)

    def training_step(self, tokens):
        return self.bart(tokens.masked_fill(torch.rand(tokens.shape) < 0.2, MASK), labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=4e-3)


module = Denoiser()
L.Trainer(max_steps=170, barebones=True).fit(module, DataLoader(train, 16, shuffle=True))
print("held-out loss", module.eval().training_step(held).item())
