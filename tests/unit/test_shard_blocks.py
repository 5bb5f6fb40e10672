"""Which submodules of a sharded model are gathered together, and how a model on `meta` gets its values."""

import pytest
import torch
from torch import nn

import devshim
from devshim._parallel.shard_blocks import find_blocks

from support.sharded import Block, LanguageModel, seeded


def test_the_default_is_the_outermost_repeated_children():
    assert list(find_blocks(LanguageModel(), None)) == ["layers.0", "layers.1"]
    stages = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Sequential(Block(), Block()), nn.ReLU(), nn.ReLU())
    assert list(find_blocks(stages, None)) == ["1.0", "1.1"]


def test_a_container_that_is_never_called_gives_its_members():
    model = nn.ModuleList(nn.ModuleList([Block(), nn.Linear(1, 1)]) for _ in range(2))
    assert list(find_blocks(model, None)) == ["0.0", "0.1", "1.0", "1.1"]


def test_a_block_with_a_tied_weight_is_left_to_the_module_around_it():
    twice = Block()
    model = nn.Sequential(twice, twice, Block(), Block(), Block())
    model[3].up.weight = model[2].up.weight
    assert list(find_blocks(model, None)) == ["0", "4"]


@pytest.mark.parametrize("blocks", [Block, [Block], {Block}, " Block ", ("Block", nn.Embedding)])
def test_classes_and_names(blocks):
    assert list(find_blocks(LanguageModel(), blocks)) == ["layers.0", "layers.1"]


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"names Layer, but .* It has: Block, Embedding"):
        devshim.shard(LanguageModel(), blocks="Layer")
    with pytest.raises(ValueError, match="ModuleList, which has no forward"):
        devshim.shard(LanguageModel(), blocks=nn.ModuleList)
    with pytest.raises(TypeError, match="blocks holds a Block"):
        devshim.shard(LanguageModel(), blocks=Block())
    with pytest.raises(TypeError, match="model is a list"):
        devshim.shard([Block()])
    with pytest.raises(ValueError, match="lazy parameters"):
        devshim.shard(nn.LazyLinear(2))


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.MultiheadAttention(4, 2), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.register_buffer("table", torch.arange(3.0, device="cpu"))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self[2].weight, std=5)


def test_meta_modules_are_reset_in_the_order_of_their_constructors():
    with torch.device("meta"):
        model = Scaled()
    torch.manual_seed(0)
    devshim.shard(model)
    actual = devshim.to_device(model.state_dict(), "cpu")
    torch.testing.assert_close(actual, seeded(Scaled).state_dict(), rtol=0, atol=0)
