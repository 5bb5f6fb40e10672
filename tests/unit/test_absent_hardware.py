"""Detection and the launch's decisions on machines that we lack, from their files and variables.

Nothing here starts a TPU or GPU runtime: a plan is made without one.
"""

import os
import types
import warnings

import pytest
import torch

import devshim
from devshim import _backends
from devshim._backends import RankInfo, eager, hardware, xla_compat
from devshim._runtime import context, discovery

KAGGLE = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_ID": "0",
    "TPU_PROCESS_ADDRESSES": "local",
    "CLOUD_TPU_TASK_ID": "0",
}
V2, V4, V5E, GOOGLES_NETWORK_CARD = "0x0027", "0x005e", "0x0063", "0x0042"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(devices, variables=None, installed=("torch_xla", "libtpu")):
        for slot, device in enumerate([GOOGLES_NETWORK_CARD, *devices]):
            folder = tmp_path / f"sys/bus/pci/devices/0000:00:{slot:02x}.0"
            folder.mkdir(parents=True)
            (folder / "vendor").write_text("0x1ae0\n")
            (folder / "device").write_text(f"{device}\n")
        monkeypatch.setattr(hardware, "ROOT", tmp_path)
        monkeypatch.setattr(hardware, "is_installed", installed.__contains__)
        monkeypatch.setattr(hardware, "accelerator_type", lambda: None)
        monkeypatch.setattr(xla_compat, "is_runtime_started", lambda: False)
        monkeypatch.setattr(discovery, "_discovered_contexts", {})
        monkeypatch.setattr(context, "_warned_topics", set())
        monkeypatch.delenv("PJRT_DEVICE")
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)

    return build


@pytest.mark.xla
@pytest.mark.parametrize(
    ("devices", "variables", "processes", "ranks"),
    [
        ([V5E] * 8, KAGGLE, 8, 8),
        ([V5E], {}, 1, 1),
        ([V2] * 4, {}, 4, 8),
        ([V4] * 4, {"TPU_PROCESS_BOUNDS": "2,1,1"}, 2, 2),
    ],
    ids=["kaggle", "colab", "v3-8", "half a v4"],
)
def test_the_plan_for_a_tpu(machine, devices, variables, processes, ranks):
    machine(devices, variables)
    backend, reason = _backends.select_backend()
    plan = backend.plan_launch(None)
    assert (backend.label(), reason.value, plan.num_processes, plan.uses_replicas) == (
        "xla (TPU)",
        "this machine has a TPU",
        processes,
        True,
    )
    assert backend.plan_launch(ranks).num_processes == processes and not backend.plan_launch(1).uses_replicas
    presets = [plan.environment.get(name, "kept") for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")]
    assert presets == [None if variables is KAGGLE else "kept"] * 2
    with pytest.raises(ValueError, match=f"nprocs is 3.*{ranks} here"):
        backend.plan_launch(3)
    assert "PJRT_DEVICE" not in os.environ


@pytest.mark.xla
def test_a_tpu_that_this_process_holds(machine, monkeypatch):
    machine([V5E])
    backend = _backends.get_backend("xla")
    monkeypatch.setattr(xla_compat, "is_runtime_started", lambda: True)
    with pytest.raises(devshim.BackendError, match="Restart Python"):
        backend.plan_launch(None)


@pytest.mark.xla
def test_torch_xla_has_the_private_names_and_the_tpus_that_devshim_knows():
    import torch_xla
    from torch_xla._internal import pjrt, tpu

    assert (
        set(tpu._TPU_PCI_DEVICE_IDS) <= hardware.TPU_PCI_IDS
        and tpu._GOOGLE_PCI_VENDOR_ID == hardware.GOOGLE_PCI_VENDOR_ID
    )
    names = ("local_rank", "local_world_size", "fn", "initializer_fn")
    assert pjrt._run_thread_per_device.__code__.co_varnames[:4] == names
    assert callable(torch_xla.runtime.get_master_ip) and callable(torch_xla.core.xla_model.xla_rendezvous)


@pytest.mark.parametrize(
    ("devices", "gpu", "words"),
    [
        ([V5E], False, "torch-tpu" if torch.__version__ >= "2.11" else "torch_xla[tpu]"),
        ([], True, "CUDA build"),
        ([], False, None),
    ],
)
def test_ending_up_on_the_cpu_warns_once_if_there_is_something_better(machine, tmp_path, devices, gpu, words):
    machine(devices, installed=())
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / ("nvidia0" if gpu else "null")).touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [devshim.device().type, devshim.world().backend] == ["cpu", "cpu"]
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)
    assert (
        _backends.get_backend("cpu").label() == "cpu"
        if words is None
        else words in _backends.get_backend("cpu").label()
    )


@pytest.fixture
def accelerators(monkeypatch):
    """Stands in for `torch.accelerator`, and records which devices are made current."""

    def build(name, count, current=0):
        chosen = []
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: types.SimpleNamespace(type=name))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
        monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
        module = types.SimpleNamespace(is_initialized=lambda: current > 0)
        monkeypatch.setattr(torch, "get_device_module", lambda _: module)
        return eager.EagerBackend(name), chosen

    return build


def test_several_gpus(accelerators):
    backend, chosen = accelerators("cuda", 4)
    backend.run_ranks(backend.plan_launch(None), 2, lambda rank_info: chosen.append(rank_info))
    assert chosen == [torch.device("cuda", 2), RankInfo(2, 4, 2, 4)]  # the device is set before anything else runs
    assert backend.device(RankInfo(7, 8, 3, 4)) == torch.device("cuda", 3)
    with pytest.raises(ValueError, match=r"nprocs is 5, but cuda has 4.*backend 'cpu'"):
        backend.plan_launch(5)
    with pytest.raises(devshim.BackendError, match=r"Local rank 4 needs cuda:4.*DEVSHIM_BACKEND=cpu"):
        backend.device(RankInfo(4, 8, 4, 8))


@pytest.mark.parametrize(("count", "current", "index"), [(4, 3, 3), (1, 0, 0)], ids=["set_device", "one visible"])
def test_a_hosts_choice_of_gpu_stands(accelerators, count, current, index):
    backend, chosen = accelerators("cuda", count, current)
    assert backend.device(RankInfo(1, 4, 1, 4)).index == index
    assert set(chosen) <= {torch.device("cuda", current)}


def test_mps_has_one_rank_and_no_float64(accelerators, monkeypatch):
    backend, _ = accelerators("mps", 1)
    batch = torch.ones(1, dtype=torch.float64)
    assert _backends.narrow_for_device(batch, torch.device("mps")).dtype == torch.float32
    monkeypatch.setattr(eager, "DEVICES_WITHOUT_FLOAT64", {"meta"})
    assert backend.upload([batch], torch.device("meta"))()[0].dtype == torch.float32
    assert (backend.plan_launch(None).num_processes, backend.widest_float) == (1, torch.float32)
    assert backend.comm_device(RankInfo(1, 2, 1, 2)).type == "cpu"  # Under torchrun, gloo has no collectives for MPS.
    with pytest.raises(ValueError, match="at most 1"):
        backend.plan_launch(2)
