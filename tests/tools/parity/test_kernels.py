"""Every kernel of the table, on generated inputs, against the CPU."""

import pytest
import torch
from hypothesis import Phase, find, given, settings

import simcuda
from .kernel_inputs import FEW_SIZES, MANY_SIZES
from .kernel_narrowing import compare, exclusions
from .kernel_table import KERNELS

CASES = [
    pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
    for name, kernel in KERNELS.items()
    for dtype in kernel.dtypes
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_kernel(backend, name, dtype, pytestconfig):
    deep = pytestconfig.getoption("hypothesis_profile") == "deep"
    kernel, left_out = KERNELS[name], exclusions(backend, name)
    num_examples = 200 if deep else 16
    if backend == "cuda" and simcuda.is_active():
        num_examples = 2  # The simulator runs the CPU's kernels, so this only shows that the suite can run.
        if name.startswith("attention"):  # It takes torch's math path, which spreads a masked NaN or infinite key.
            left_out = [kinds | {"infinity", "NaN"} for kinds in left_out]

    @settings(max_examples=num_examples)
    @given(kernel.inputs(dtype, MANY_SIZES if deep else FEW_SIZES))
    def agrees(args):
        compare(backend, kernel, dtype, args, *left_out)

    agrees()


@pytest.mark.xla
@pytest.mark.parametrize(
    ("name", "dtype", "is_smallest"),
    [
        ("hardtanh", torch.float32, lambda x: x.abs().tolist() == [[1]]),
        ("logsigmoid", torch.float32, lambda x: x.isneginf().tolist() == [[True]]),
        ("cummax", torch.int64, lambda x: x.tolist() == [[0, 0], [0, 0]]),
        ("right_shift", torch.int64, lambda x, by: x.numel() == 1 and by <= 1),
    ],
)
def test_without_the_table_the_suite_finds_a_difference_and_shrinks_it(name, dtype, is_smallest):
    def differs(args):
        try:
            compare("xla", KERNELS[name], dtype, args)
        except AssertionError:
            return True
        return False

    search = settings(max_examples=2000, derandomize=True)
    found = find(KERNELS[name].inputs(dtype, MANY_SIZES[:3]), differs, settings=search)
    assert is_smallest(*found), found


@pytest.mark.xla
@pytest.mark.parametrize(
    ("name", "dtype"), [("max_pool2d_dilated", torch.float32), ("cumsum", torch.bool), ("mul", torch.complex128)]
)
def test_without_the_table_the_suite_finds_differences_in_options_and_rare_dtypes(name, dtype):
    assert dtype in KERNELS[name].dtypes

    @settings(max_examples=16, phases=[Phase.generate], report_multiple_bugs=False)
    @given(KERNELS[name].inputs(dtype, FEW_SIZES))
    def agrees(args):
        compare("xla", KERNELS[name], dtype, args)

    with pytest.raises(AssertionError, match=r"^xla (differs|raises)"):
        agrees()
