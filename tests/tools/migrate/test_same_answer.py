"""A ported script, with its notes followed, gives the answer of the plain loop."""

import pytest
import torch

from .porting import port
from support.worlds import on

pytestmark = pytest.mark.needs("libcst", "nbformat")

SCRIPT = """
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(3)
features = torch.arange(88.0).sin().view(22, 4)
dataset = TensorDataset(features, torch.arange(22) % 3)
model = torch.nn.Linear(4, 3).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
total = 0.0
for x, y in DataLoader(dataset, batch_size=8):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.cuda()), y.cuda(), reduction="sum")
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizer.step()
    total += loss.item()
torch.save({"model": model.state_dict()}, path)
"""


def run_script(rank, source, path):
    names = {"path": path}
    exec(source, names)
    return names["total"]


@on("cpu1 cpu3 xla1 cuda2")
def test_the_notes_lead_to_the_plain_loops_answer(ranks, tmp_path):
    expected_total = run_script(0, SCRIPT.replace(".cuda()", ""), tmp_path / "plain.pt")
    ported, notes = port(SCRIPT, header="")
    assert {name for _, name in notes} == {"summed loss", "metric"}

    followed = ported.replace("backward(loss)", 'backward(loss, "sum")') + 'total = devshim.reduce(total, "sum")\n'
    assert port(followed, header="") == (followed, set())
    for total in ranks.run(run_script, followed, tmp_path / "ported.pt"):
        assert total == pytest.approx(expected_total, abs=1e-4)
    torch.testing.assert_close(torch.load(tmp_path / "ported.pt"), torch.load(tmp_path / "plain.pt"))
