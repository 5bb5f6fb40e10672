"""A pytest plugin that writes each outcome as it comes, so that a run that is cut short still counts."""

import json
import os
import re

import pytest

FILE_VARIABLE = "DEVSHIM_OUTCOMES_FILE"
# A machine without a network may lack these. The tests that need one say nothing about its accelerator.
_MISSING_PACKAGE = re.compile(r"No module named \W*(nbformat|nbclient|sklearn)\b")
# The folders with the most to say come first, in case time runs out.
_ORDER = ("tests/distributed", "tests/unit", "tests/integration")


def _record(test, **facts):
    with open(os.environ[FILE_VARIABLE], "a") as file:
        print(json.dumps({"test": test, **facts}), file=file)


def _skip_if_a_package_is_missing(report):
    if report.failed and (missing := _MISSING_PACKAGE.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, f"needs {missing[1]}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _skip_if_a_package_is_missing(report)
    if report.failed:
        _record(report.nodeid, gpus=1, outcome="failed")
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in _ORDER])


def pytest_collection_finish(session):
    for item in session.items:
        gpus = max(marker.kwargs.get("gpus", 1) for marker in item.iter_markers("cuda"))
        _record(item.nodeid, gpus=gpus, outcome="not reached")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    _skip_if_a_package_is_missing(report)
    if report.when == "call" or not report.passed:
        _record(item.nodeid, outcome=report.outcome)
    return report
