"""`spawn` wherever people work: scripts, a notebook, torchrun."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch

from support.resumable import train
from support.worlds import on, python, script, torchrun, wait_until

TESTS = Path(__file__).parents[1]
UNGUARDED = (
    "import devshim\nprint('once')\ndef work(rank): return rank\nprint(devshim.spawn(work, nprocs=2, backend='cpu'))"
)


@pytest.mark.parametrize("how", [["main.py"], ["-m", "main"], ["-c", UNGUARDED], ["-c", "import main"]], ids=range(4))
def test_programs_with_no_main_guard(tmp_path, how):
    script(tmp_path, UNGUARDED)
    result = python(*how, cwd=tmp_path)
    assert result.stdout == "once\n[0, 1]\n", result.stderr


def test_workers_that_are_not_forked_get_the_scripts_classes(tmp_path):
    text = """
        import torch, devshim

        class Squares:
            def __len__(self): return 4
            def __getitem__(self, index): return index * index

        class Batch(list):
            pass

        def work(rank):
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 60}
            options["collate_fn"] = lambda samples: Batch(samples)
            return list(devshim.loader(torch.utils.data.DataLoader(Squares(), 4, **options)))

        print(devshim.spawn(work, backend="cpu"))
    """
    result = python(script(tmp_path, text))
    assert result.stdout == "[[[0, 1, 4, 9]]]\n", result.stderr


DEFINITIONS = """
class Scaled(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return torch.tensor([float(index * {})])

class Net(nn.Module):
    def forward(self, x): return x + 1

def train(rank, data, pause=0):
    model = Net()
    for x in devshim.progress(devshim.loader(DataLoader(data, 4, num_workers=1))):
        print("rank", rank, "has", model(x).flatten().tolist())
        if pause:
            open("sleeping", "w").close()
            time.sleep(pause)
"""


@on("cpu2 xla2 threads2")
@pytest.mark.needs("nbclient", "ipykernel")
def test_a_notebook(world, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    def launch(arguments):
        return f"devshim.spawn(train, ({arguments},), nprocs=2, backend={world.backend!r});"

    cells = [
        "import time, psutil, torch, devshim\nfrom torch import nn\nfrom torch.utils.data import DataLoader\n"
        "torch.ones(1, requires_grad=True).sum().backward()\ndevshim.seed(0)\nprint(devshim.world_size())",
        DEFINITIONS.format(1),
        launch("Scaled()"),
        DEFINITIONS.format(10),
        launch("Scaled(), 1000"),
        "print(len(psutil.Process().children(recursive=True)))",
        launch("Scaled()"),
        launch("Scaled(), 'long'"),
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = NotebookClient(notebook, timeout=120, allow_errors=True)

    def interrupt():
        wait_until((tmp_path / "sleeping").exists, 120)
        os.kill(client.km.provisioner.pid, 2)

    threading.Thread(target=interrupt, daemon=True).start()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    client.execute(cwd=tmp_path, env=os.environ | world.environment() | {"PATH": path})

    def text(cell, stream="stdout"):
        outputs = notebook.cells[cell].outputs
        return "".join(output.text for output in outputs if output.get("name") == stream)

    errors = {n: out for n, cell in enumerate(notebook.cells) for out in cell.outputs if out.output_type == "error"}
    assert {n: error.ename for n, error in errors.items()} == {4: "KeyboardInterrupt", 7: "TypeError"}, errors
    assert sorted(text(2).splitlines()) == ["rank 0 has [1.0, 2.0]", "rank 1 has [3.0, 4.0]"]
    assert text(5) == "1\n"  # the idle fork server
    assert sorted(text(6).splitlines()) == ["rank 0 has [1.0, 11.0]", "rank 1 has [21.0, 31.0]"]
    assert text(6, "stderr").count("\n") == 2  # what spawn uses, and one bar
    assert "rank" in "".join(errors[7].traceback) and "sleep" in "".join(errors[7].traceback)


TRAINS = f"""
    import os, sys, devshim
    sys.path.append({str(TESTS)!r})
    from support.resumable import train

    kill_at = 7 if "kill" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None
    results = devshim.spawn(train, (sys.argv[1] + "/run.pt", 0, 6, kill_at))
    devshim.save(results, sys.argv[1] + "/results.pt")
"""


@on("cpu2 xla2")
def test_a_torchrun_that_restarts_gives_spawns_answer(world, ranks, tmp_path):
    program = [script(tmp_path, TRAINS), tmp_path, "kill"]
    agent = torchrun("--nproc-per-node=2", "--max-restarts=1", *program, env={"DEVSHIM_BACKEND": world.backend})
    output = agent.communicate()[0]
    assert agent.returncode == 0, output
    expected = ranks.run(train, tmp_path / "never.pt")
    results = torch.load(tmp_path / "results.pt")
    assert [began for *_, began in results] == [6, 6]
    torch.testing.assert_close(
        [weights for weights, *_ in results], [weights for weights, *_ in expected], rtol=0, atol=0
    )


@pytest.mark.parametrize("first", ["pass", "devshim.barrier()"])
def test_under_torchrun_a_rank_that_has_finished_is_noticed(tmp_path, first):
    path = script(tmp_path, f"import devshim\n{first}\nif devshim.is_main():\n    devshim.save(1, 'never.pt')")
    output = torchrun("--nproc-per-node=2", path).communicate()[0]
    assert "MismatchError" in output and "rank 1: finished" in output and "main.py:4" in output, output
