"""The public docstrings are complete, their examples run, and the API page is made from them."""

import doctest
import inspect
import os
import runpy
from pathlib import Path

import pytest
import torch

import devshim
import devshim.testing

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC = [getattr(module, name) for module in (devshim, devshim.testing) for name in module.__all__]
FUNCTIONS = {value.__name__: value for value in PUBLIC if inspect.isfunction(value)}


def test_the_page_is_up_to_date():
    page = runpy.run_path(str(DOCS / "make_api.py"))["render"]()
    assert page == (DOCS / "api.md").read_text(encoding="utf-8"), "Run: python docs/make_api.py"


@pytest.mark.needs("hypothesis")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_lists_its_arguments_and_its_example_runs(name, tmp_path, monkeypatch):
    function = FUNCTIONS[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVSHIM_BACKEND", "cpu")
    assert [
        parameter for parameter in inspect.signature(function).parameters if f"{parameter}: " not in function.__doc__
    ] == []
    names = {"os": os, "torch": torch, "devshim": devshim}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert results.attempted and not results.failed
