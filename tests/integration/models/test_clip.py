"""transformers' CLIP, whose loss spans the whole batch, trains through `gather` as it does with its own loss."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import devshim

from .model_support import assert_same_training, on_two_ranks, weights

pytestmark = pytest.mark.models


def problem():
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 49}
    vision = tower | {"image_size": 8, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))
    captions = F.pad(torch.randint(1, 49, (21, 5)), (0, 1), value=49)
    batches = DataLoader(TensorDataset(captions, torch.randn(21, 3, 8, 8)), batch_size=7)  # which splits 4 to 3
    return model, torch.optim.SGD(model.parameters(), lr=1e-2), batches


def plain_loop():
    model, optimizer, batches = problem()
    before = weights(model)
    for captions, images in batches:
        optimizer.zero_grad()
        model(captions, images, return_loss=True).loss.backward()
        optimizer.step()
    return before, weights(model)


def train(rank):
    model, optimizer, batches = problem()
    devshim.replicate(model)
    for captions, images in devshim.loader(batches):
        optimizer.zero_grad()
        output = model(captions, images)
        texts, pictures = devshim.gather((output.text_embeds, output.image_embeds))
        logits = texts @ pictures.T * model.logit_scale.exp()
        pairs = torch.arange(len(logits), device=logits.device)
        devshim.backward((F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2)
        optimizer.step()
        devshim.mark_step()
    return weights(model)


@on_two_ranks
def test_clip(ranks):
    before, expected = plain_loop()
    for actual in ranks.run(train):
        assert_same_training(before, expected, actual)
