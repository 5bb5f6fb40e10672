"""Turns outcomes into rows for the table in docs/support.md."""

import collections
import json

HEADER = "| backend | form | status | evidence |\n|---|---|---|---|"


def read_outcomes(lines):
    """Count the recorder's outcomes, for the tests on one GPU and for those on several."""
    tests = collections.defaultdict(dict)
    for facts in map(json.loads, lines):
        tests[facts["test"]].update(facts)
    counts = {"one GPU": collections.Counter(), "several GPUs": collections.Counter()}
    for facts in tests.values():
        counts["one GPU" if facts["gpus"] == 1 else "several GPUs"][facts["outcome"]] += 1
    return counts


def status(counts, is_simulated):
    if counts["failed"]:
        return "FAILED"
    if counts["not reached"]:
        return "UNFINISHED"
    if not counts["passed"]:
        return "not run"
    return "simulated" if is_simulated else "ran"


def row(backend, form, counts, is_simulated, machine):
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no tests"
    return f"| `{backend}` | {form} | {status(counts, is_simulated)} | {outcomes}. {machine} |"
