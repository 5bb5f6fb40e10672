"""Starting a sharded run, and getting its results back."""

import pytest
import torch
from torch.utils.data import DataLoader

import devshim

from support.sharded import WIDTH, Block, LanguageModel, seeded
from support.worlds import script, torchrun


def sharded_state(rank):
    model = devshim.shard(seeded(LanguageModel, seed=rank))
    model(devshim.to_device(torch.zeros(2, 2, dtype=torch.long))).cpu()
    return {"weights": model.state_dict()}


@pytest.mark.parametrize(
    ("backend", "line"),
    [
        ("cpu", "devshim: 2 ranks on cpu"),
        pytest.param(
            "xla", "devshim: 1 rank on xla (CPU platform, not a TPU), with SPMD over 2 devices", marks=pytest.mark.xla
        ),
    ],
)
def test_spawn_says_what_it_uses_and_returns_whole_tensors(backend, line, capfd):
    results = devshim.spawn(sharded_state, nprocs=2, backend=backend, sharded=True)
    assert capfd.readouterr().err.splitlines() == [line]
    for result in results:
        assert {type(tensor) for tensor in result["weights"].values()} == {torch.Tensor}
        torch.testing.assert_close(result["weights"], seeded(LanguageModel).state_dict(), rtol=0, atol=0)


def test_under_torchrun_shard_creates_the_default_group(tmp_path):
    code = """
        import torch, devshim
        model = devshim.shard(torch.nn.Linear(1, 2, bias=False))
        devshim.backward(model(torch.tensor([[1.0 + 2 * devshim.rank()]])).mean())
        devshim.print("gradient", model.weight.grad.full_tensor().tolist())
    """
    process = torchrun("--nproc-per-node=2", script(tmp_path, code))
    output, _ = process.communicate()
    assert process.returncode == 0 and "gradient [[1.0], [1.0]]" in output, output


def two_steps(rank):
    model = devshim.shard(seeded(Block))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in devshim.loader(DataLoader(torch.linspace(0, 9, 6 * WIDTH).sin().view(6, WIDTH), 3)):
        optimizer.zero_grad()
        devshim.backward(model(x).square().mean())
        optimizer.step()


@pytest.mark.xla
def test_verify_compares_fsdp_and_spmd_with_one_device():
    report = devshim.verify(two_steps, nprocs=2, backends=["xla"], sharded=True)
    assert report.findings == []
    for backend in ("cpu", "xla"):
        assert any(line.startswith(f"On 2 {backend} ranks, sharded: 2 steps") for line in report.compared), (
            report.compared
        )
