"""After `migrate` alone, a script trains the original's weights, however it spells its device."""

import pytest
import torch

from .porting import port
from support.worlds import on

pytestmark = pytest.mark.needs("nbformat")

SCRIPT = """
import argparse
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(3)
dataset = TensorDataset(torch.arange(88.0).sin().view(22, 4), torch.arange(22) % 3)
model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
{place}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for x, y in DataLoader(dataset, batch_size=8):
    y.numpy()  # The labels must still be on the CPU.
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(move(x)), move(y)).backward()
    optimizer.step()
torch.save(model.state_dict(), path)
"""

SPELLINGS = {
    "an option": """
parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda")
args = parser.parse_args([])
model.to(args.device)
move = lambda tensor: tensor.to(args.device)
""",
    "a default argument": """
def move(value, device="cuda:0"):
    return value.to(device)
model = move(model)
""",
    "a helper": """
def get_device():
    return torch.device("cuda")
move = lambda tensor: tensor.to(get_device())
model = model.to(get_device())
""",
    "a test": """
cuda = torch.cuda.is_available()
if cuda:
    model.cuda()
move = lambda tensor: tensor.cuda() if cuda else tensor
""",
}


def run_scripts(rank, sources, folder):
    """Return the type of the device that each script trained on."""
    kinds = []
    for name, source in sources.items():
        names = {"path": folder / f"{name}.pt"}
        exec(source, names)
        kinds.append(names["model"][0].weight.device.type)
    return kinds


@on("cpu2 xla1 cuda2")
def test_the_port_trains_the_originals_weights_on_the_ranks_device(world, ranks, tmp_path):
    run_scripts(0, {"plain": SCRIPT.format(place="move = lambda tensor: tensor")}, tmp_path)
    ported = {}
    for name, place in SPELLINGS.items():
        ported[name], notes = port(SCRIPT.format(place=place), header="")
        assert notes == []

    assert ranks.run(run_scripts, ported, tmp_path) == [[world.backend] * len(SPELLINGS)] * world.size
    for name in SPELLINGS:
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), torch.load(tmp_path / "plain.pt"))
