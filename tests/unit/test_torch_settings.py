"""torch's process-wide switches. Each case runs in forks, since some switches can never be put back."""

import os
import pickle
import traceback

import pytest
import torch
from torch import backends

import devshim
from devshim._backends import TorchSettings, full_precision

HAS_TREE = torch.__version__ >= "2.9"
OLDER = [
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]
NEWER = [
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'ieee'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'; backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.fp32_precision = 'ieee'",
]
PRECISIONS = ["pass", *OLDER, *(NEWER if HAS_TREE else [])]
OTHERS = """
backends.cudnn.enabled = not backends.cudnn.enabled
backends.cudnn.benchmark = backends.cudnn.deterministic = True
backends.cuda.enable_flash_sdp(False)
backends.cuda.enable_mem_efficient_sdp(False)
backends.cuda.enable_cudnn_sdp(False)
backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
backends.mha.set_fastpath_enabled(False)
torch.set_deterministic_debug_mode("warn")
torch.set_anomaly_enabled(True)
"""
READINGS = [
    *(f"backends.{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")),
    *(f"backends.cudnn.{name}" for name in ("allow_tf32", "enabled", "benchmark", "deterministic")),
    *(f"backends.cuda.{name}_sdp_enabled()" for name in ("flash", "mem_efficient", "cudnn")),
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.mha.get_fastpath_enabled()",
    "torch.get_float32_matmul_precision()",
    "torch.is_deterministic_algorithms_warn_only_enabled()",
    "torch.is_anomaly_enabled()",
]


def read_switches():
    """Ask torch itself. "none" and "ieee" mean the same to a kernel."""
    readings = {}
    for reading in READINGS:
        try:
            value = eval(reading, {"torch": torch, "backends": backends})
            readings[reading] = "ieee" if value == "none" else value
        except (RuntimeError, AttributeError):
            readings[reading] = "refused"
    return readings


def in_a_fork(statement, function):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            exec(statement, {"torch": torch, "backends": backends})
            os.write(writer, pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(pid, 0)
    return result


pytestmark = pytest.mark.filterwarnings("ignore:.*(TF32|fork)")


@pytest.mark.parametrize("statement", [*PRECISIONS, pytest.param(OTHERS, id="others")])
def test_another_process_gets_the_same_switches(statement):
    settings, expected = in_a_fork(statement, lambda: (TorchSettings.capture(), read_switches()))
    assert in_a_fork("pass", lambda: settings.apply() or read_switches()) == expected


@pytest.mark.parametrize("statement", PRECISIONS)
def test_full_precision_turns_tf32_off_for_its_block(statement):
    def around_a_block():
        before = read_switches()
        with full_precision():
            inside = read_switches()
        return before, inside, read_switches()

    before, inside, after = in_a_fork(statement, around_a_block)
    assert after == before
    assert inside["backends.cudnn.allow_tf32"] is inside["backends.cuda.matmul.allow_tf32"] is False
    assert not {"tf32", "bf16", "high", "medium"} & set(inside.values())


def test_spawned_ranks_get_the_callers_switches():
    original = TorchSettings.capture()
    try:
        exec(f"{OTHERS}\nbackends.cudnn.allow_tf32 = False")
        assert devshim.spawn(lambda _: read_switches(), backend="cpu") == [read_switches()]
    finally:
        original.apply()
