"""A stand-in for TorchTPU 0.2 on a v5e with 4 chips. Every Python with this folder on its path gets it.

It has no tensors. It enforces what the real library asks of a launch, of a process group and of its generator.
"""

import atexit
import os
import sys
import types

import torch
import torch.distributed as dist

NUM_CHIPS = 4
TOPOLOGIES = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}
NEEDED_BY_RANKS = "RANK LOCAL_RANK MASTER_ADDR MASTER_PORT TORCH_TPU_SLICEBUILDER_ADDRESSES TORCH_TPU_TOPOLOGY"

variables_at_import = dict(os.environ)
importer_pid = os.getpid()
generator = torch.Generator()
runtime = types.SimpleNamespace(is_started=False)


def start_runtime():
    """Return this process's device index."""
    if os.getpid() != importer_pid:
        raise RuntimeError("The TPU can't be used in a forked process.")
    world_size = int(variables_at_import.get("WORLD_SIZE", 1))
    if world_size > 1:
        if missing := [name for name in NEEDED_BY_RANKS.split() if name not in variables_at_import]:
            raise RuntimeError(f"A rank needs {missing}.")
        assert len(variables_at_import["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) == world_size
    runtime.is_started = True
    return int(variables_at_import.get("LOCAL_RANK", 0))


def set_tpu_launch_env(*, nnodes=None, nproc_per_node=None):
    count = nproc_per_node or NUM_CHIPS
    if count not in TOPOLOGIES:
        raise RuntimeError(f"no topology has {count} devices")
    os.environ.setdefault("TORCH_TPU_SLICEBUILDER_ADDRESSES", ",".join(["localhost:1"] * count))
    os.environ.setdefault("TORCH_TPU_TOPOLOGY", TOPOLOGIES[count])


def set_device_index(device):
    if getattr(device, "index", device) != start_runtime():
        raise ValueError("A process can't change its TPU.")


def get_rng_state(device="tpu"):
    if not sys._getframe(1).f_globals["__name__"].startswith("torch."):
        raise RuntimeError("get_rng_state is internal to torch.")
    return generator.get_state()


def set_rng_state(state, device="tpu"):
    assert torch.device(device).index in (None, start_runtime())
    generator.set_state(state)


def create_process_group(store, rank, size, timeout):
    start_runtime()
    assert size == int(variables_at_import["WORLD_SIZE"]), "The first group must hold every rank."
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@atexit.register
def shut_down():
    if runtime.is_started and dist.is_initialized():
        print("TorchTPU would now wait in a barrier.", file=sys.stderr)


class DeviceModule(types.ModuleType):
    @property
    def default_generators(self):
        return [generator if index == start_runtime() else None for index in range(NUM_CHIPS)]


tpu = DeviceModule("torch.tpu")
vars(tpu).update(
    distributed=types.SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env),
    is_available=lambda: True,
    is_initialized=lambda: runtime.is_started,
    _is_in_bad_fork=lambda: os.getpid() != importer_pid,
    device_count=lambda: NUM_CHIPS,
    manual_seed_all=generator.manual_seed,
    get_rng_state=get_rng_state,
    set_rng_state=set_rng_state,
)
torch.utils.rename_privateuse1_backend("tpu")
torch._register_device_module("tpu", tpu)
dist.Backend.register_backend("tpu_dist", create_process_group, devices=["tpu"])
vars(torch.accelerator).update(
    current_accelerator=lambda check_available=False: torch.device("tpu"),
    device_count=lambda: NUM_CHIPS,
    current_device_index=start_runtime,
    set_device_index=set_device_index,
)
