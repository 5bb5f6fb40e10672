"""A convolutional GAN, with two models and two optimizers, trains on two ranks as it does in a plain loop."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

from .model_support import assert_same_training, on_two_ranks, weights

pytestmark = pytest.mark.models


def problem():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.ConvTranspose2d(6, 8, 4), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh())
    critic = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4), nn.Flatten(0))
    models = nn.ModuleList([generator, critic])
    optimizers = [torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.999)) for model in models]
    # The noise is part of the data, since random draws depend on the world. The last batch splits 3 to 2.
    data = TensorDataset(torch.rand(29, 1, 8, 8), torch.randn(29, 6, 1, 1))
    return models, optimizers, DataLoader(data, batch_size=8)


def plain_loop():
    models, (generator_optimizer, critic_optimizer), batches = problem()
    (generator, critic), before = models, weights(models)
    for real, noise in batches:
        fake = generator(noise)
        critic_optimizer.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()
    return before, weights(models)


def train(rank):
    models, (generator_optimizer, critic_optimizer), batches = problem()
    generator, critic = map(devshim.replicate, models)
    # The generator's pass leaves unreduced gradients on the critic. They are never stepped, so nothing should warn.
    with warnings.catch_warnings():
        warnings.simplefilter("error", devshim.DevshimWarning)
        for real, noise in devshim.loader(batches):
            fake = generator(noise)
            critic_optimizer.zero_grad()
            (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
            devshim.reduce_gradients(critic, weight=len(real))
            critic_optimizer.step()
            generator_optimizer.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            devshim.reduce_gradients(generator, weight=len(real))
            generator_optimizer.step()
            devshim.mark_step()
    return weights(models)


@on_two_ranks
def test_gan(ranks):
    before, expected = plain_loop()
    for actual in ranks.run(train):
        assert_same_training(before, expected, actual)
