"""What accelerators the machine has, from local files and variables alone."""

import importlib.util
import os
from pathlib import Path

ROOT = Path("/")

_GOOGLE = "0x1ae0"
_TPU_V2_AND_V3 = "0x0027"
_TPUS = {_TPU_V2_AND_V3, "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def _tpu_device_ids() -> list[str]:
    vendors = ROOT.glob("sys/bus/pci/devices/*/vendor")
    ids = [(path.parent / "device").read_text().strip() for path in vendors if path.read_text().strip() == _GOOGLE]
    return [device for device in ids if device in _TPUS]


def tpu_chips() -> int:
    return len(_tpu_device_ids())


def tpu_cores_per_chip() -> int:
    return 2 if _TPU_V2_AND_V3 in _tpu_device_ids() else 1


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def accelerator_hint() -> str | None:
    """A sentence for a run on the CPU, if the machine has an accelerator that torch does not see."""
    if tpu_chips() or "TPU_ACCELERATOR_TYPE" in os.environ:
        if not (is_installed("torch_xla") and is_installed("libtpu")):
            return "This machine has a TPU, but not its software. Run: pip install 'torch_xla[tpu]'"
        return "This machine has a TPU. To use it, unset PJRT_DEVICE and ask for no other backend."
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(ROOT.glob("dev/nvidia[0-9]*")):
        return (
            "This machine has an NVIDIA GPU that torch can't use. "
            "Install a CUDA build of torch that fits the driver (see nvidia-smi)."
        )
    return None
