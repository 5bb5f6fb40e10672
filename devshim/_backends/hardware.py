"""Finds the machine's accelerators from local files and variables, without starting a device's runtime."""

import importlib.util
import os
from pathlib import Path

import torch

ROOT = Path("/")

GOOGLE_PCI_VENDOR_ID = "0x1ae0"
_TPU_V2_AND_V3_PCI_ID = "0x0027"
TPU_PCI_IDS = {_TPU_V2_AND_V3_PCI_ID, "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def accelerator_type() -> str | None:
    """Return the type of the accelerator that torch itself can use, such as "cuda"."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "xla" or torch.accelerator.device_count() == 0:
        return None
    return accelerator.type


def num_tpu_chips() -> int:
    return len(_tpu_pci_ids())


def tpu_cores_per_chip() -> int:
    return 2 if _TPU_V2_AND_V3_PCI_ID in _tpu_pci_ids() else 1


def _tpu_pci_ids() -> list[str]:
    """Return the PCI device id of each TPU chip."""
    ids = []
    for vendor_file in ROOT.glob("sys/bus/pci/devices/*/vendor"):
        if vendor_file.read_text().strip() == GOOGLE_PCI_VENDOR_ID:
            ids.append(vendor_file.with_name("device").read_text().strip())
    return [device_id for device_id in ids if device_id in TPU_PCI_IDS]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def unused_accelerator_hint() -> str | None:
    """For a run on the CPU, say what better device the machine has, and how to use it."""
    if name := accelerator_type():
        return f"This machine has {name}, which is unused. To use it, ask for the backend {name!r}."
    if num_tpu_chips() or "TPU_ACCELERATOR_TYPE" in os.environ:
        if not (is_installed("torch_xla") and is_installed("libtpu")):
            package = "torch-tpu" if torch.__version__ >= "2.11" else "'torch_xla[tpu]'"
            return f"This machine has a TPU, but not its software. Run: pip install {package}"
        return "This machine has a TPU. To use it, unset PJRT_DEVICE and ask for no other backend."
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpus_are_hidden and any(ROOT.glob("dev/nvidia[0-9]*")):
        return (
            "This machine has an NVIDIA GPU that torch can't use. "
            "Install a CUDA build of torch that fits the driver (see nvidia-smi)."
        )
    return None


def with_unused_accelerator_hint(label: str) -> str:
    """Extend the label of a backend that runs on the CPU."""
    hint = unused_accelerator_hint()
    return f"{label}. {hint}" if hint else label
