"""CLIP matches digits to their captions, with a loss over all pairs of the batch and a learnt temperature."""

import torch
import torch.nn.functional as F
from common import digits
from transformers import CLIPConfig, CLIPModel

torch.manual_seed(0)
(images, labels), held = digits()
captions = torch.cat([torch.randint(2, 60, (10, 3)), torch.full((10, 1), 63)], 1)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
words = sizes | {"vocab_size": 64, "bos_token_id": 62, "eos_token_id": 63}
patches = sizes | {"image_size": 8, "patch_size": 4, "num_channels": 1}
model = CLIPModel(CLIPConfig(text_config=words, vision_config=patches, projection_dim=16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(170):
    rows = torch.randint(len(images), (24,))
    optimizer.zero_grad()
    model(captions[labels[rows]], images[rows], return_loss=True).loss.backward()
    optimizer.step()
print("held-out loss", F.cross_entropy(model.eval()(captions, held.images).logits_per_image, held.labels).item())
