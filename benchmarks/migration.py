"""`devshim migrate --write` on a folder of ordinary training scripts, against LibCST parsing and printing them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import duration

FILES = 1000
HEADER = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""
EXPERIMENT = """

class Net{n}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(64, width)
        self.output = nn.Linear(width, 10)

    def forward(self, x):
        return self.output(F.relu(self.hidden(x)))


def accuracy{n}(model, batches):
    correct = 0
    with torch.no_grad():
        for x, y in batches:
            correct += (model(x.cuda()).argmax(1) == y.cuda()).sum().item()
    return correct / len(batches.dataset)


def train{n}(train_set, test_set, epochs=10):
    torch.manual_seed({n})
    model = Net{n}(128).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = DataLoader(train_set, batch_size=64, shuffle=True)
    for epoch in range(epochs):
        for x, y in batches:
            # One step of training.
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        print(f"epoch {{epoch}}: {{accuracy{n}(model, DataLoader(test_set, batch_size=256)):.1%}}")
    torch.save(model.state_dict(), "net{n}.pt")
"""
SCRIPT = HEADER + "".join(EXPERIMENT.format(n=n) for n in range(4))


def migration():
    """The machine may be shared, so both sides are measured in CPU time. Ours includes starting Python and torch."""
    import libcst

    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            Path(folder, f"train_{number}.py").write_text(SCRIPT)
        start = cpu_time_of_children()
        subprocess.run([sys.executable, "-m", "devshim", "migrate", "--write", folder], capture_output=True, check=True)
        seconds = cpu_time_of_children() - start
        assert all("devshim.backward" in path.read_text() for path in Path(folder).iterdir())
    start = time.process_time()
    for _ in range(FILES):
        assert libcst.parse_module(SCRIPT).code == SCRIPT
    baseline = time.process_time() - start
    print(
        f"| migrating {FILES} scripts of {SCRIPT.count(chr(10))} lines | LibCST's parse and print, "
        f"{duration(baseline)} | 1.3x | devshim {seconds / baseline:.2f}x, {duration(seconds)} |",
        flush=True,
    )


def cpu_time_of_children():
    times = os.times()
    return times.children_user + times.children_system
