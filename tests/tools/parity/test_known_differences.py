"""Each row of the table is still true, and the docs and `check()` read the same rows."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from devshim._tools import differences as known_differences
from devshim.testing import assert_parity

from .difference_rows import function, inputs, markdown, measured
from .kernel_narrowing import CASES, VALUES
from .kernel_table import KERNELS


def each(rows):
    marked = [pytest.param(row, id=row.name, marks=getattr(pytest.mark, row.backend)) for row in rows]
    return pytest.mark.parametrize("row", marked)


@each(known_differences.table())
def test_it_still_differs_as_recorded(row):
    assert (measured(row, "cpu"), measured(row, row.backend)) == (row.on_cpu, row.on_backend)
    assert row.on_cpu != row.on_backend
    with pytest.raises(AssertionError, match=rf"^{row.backend} (differs|raises)"):
        assert_parity(function(row, row.call), *inputs(row), backends=row.backend, grad=row.in_gradient)


@each(row for row in known_differences.table() if row.workaround)
def test_its_workaround_gives_what_the_call_gives_on_the_cpu(row):
    def call_or_workaround(*args):
        return function(row, row.call if args[0].is_cpu else row.workaround)(*args)

    assert_parity(call_or_workaround, *inputs(row), backends=row.backend, grad=row.in_gradient)


@pytest.mark.parametrize("row", [row for row in known_differences.table() if row.warn_for], ids=lambda row: row.name)
def test_a_warning_is_found_from_the_call_and_not_from_its_workaround(row):
    def reached(source):
        found = []

        class Watch(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                found.append(known_differences.reached_by(row.backend, func))
                return func(*args, **kwargs or {})

        with Watch():
            function(row, source)(*inputs(row))
        return [entry for entry in found if entry]

    assert reached(row.call) == [row]
    assert reached(row.workaround) == []
    assert row.workaround in row.finding


def test_there_is_no_warning_on_the_cpu_or_for_edge_cases():
    assert known_differences.reached_by("cpu", F.elu) is None
    assert known_differences.reached_by("xla", F.layer_norm) is None
    assert known_differences.reached_by("xla", torch.max) is None


def test_rows_exclude_known_kinds_of_input_from_known_kernels():
    excluded = [pair for row in known_differences.table() for pair in row.excludes.items()]
    assert {kind for kind, _ in excluded} == {*VALUES, *CASES}
    assert {name for _, names in excluded for name in names} <= set(KERNELS)


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[3] / "docs" / "support.md").read_text(encoding="utf-8")
    assert markdown() in page, "Paste the output of: python -m tests.tools.parity.difference_rows"
