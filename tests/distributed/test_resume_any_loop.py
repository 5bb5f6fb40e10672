"""A random loop, stopped at a random save and resumed on a random world size, equals the unbroken run or has warned.

The loops are source text, because the loader reads its caller's bytecode. For a longer search, run this file with
`--hypothesis-profile=deep`.
"""

import itertools
import re
import textwrap
import warnings
from typing import NamedTuple

import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import devshim

from support.loaders import Stream
from support.worlds import World

BATCH_SIZE = 4
EPOCHS = 4

# `a` and `b` have the same length, and `short` has fewer batches. STEP stands for the body of the training step.
EXACT_LOOPS = {
    "for": "for x in a:\n    STEP",
    "enumerate": "for _, x in enumerate(a):\n    STEP",
    "progress": "for x in devshim.progress(a, disable=True):\n    STEP",
    "generator": "for x in (batch for batch in a):\n    STEP",
    "yield from": "for x in delegate(a):\n    STEP",
    "map": "for x in map(torch.clone, a):\n    STEP",
    "named iterator": "it = iter(a)\nfor x in it:\n    STEP",
    "zip": "for x in map(torch.cat, zip(a, b)):\n    STEP",
    "strict zip": "for x in map(torch.cat, zip(a, b, strict=True)):\n    STEP",
    "zip with a count": "for _, x in zip(itertools.count(), a):\n    STEP",
    "next with a default": "it = iter(a)\nwhile (x := next(it, None)) is not None:\n    STEP",
    "next in try": (
        "it = iter(a)\nwhile True:\n    try:\n        x = next(it)\n    except StopIteration:\n        break\n    STEP"
    ),
    "iter again on StopIteration": (
        "for x in a:\n    try:\n        y = next(other)\n    except StopIteration:\n        other = iter(short)\n"
        "        y = next(other)\n    x = torch.cat([x, y])\n    STEP"
    ),
    "an endless second loader": "for x in a:\n    x = torch.cat([x, next(endless)])\n    STEP",
    "a peek for each step": "for x in a:\n    x = torch.cat([x, next(iter(b))])\n    STEP",
}
OTHER_LOOPS = {
    "islice": "for x in itertools.islice(a, 2):\n    STEP",
    "break": "for i, x in enumerate(a):\n    STEP\n    if i == 1:\n        break",
    "zip with a range": "for _, x in zip(range(2), a):\n    STEP",
    "zip, the short one first": "for x in map(torch.cat, zip(short, a)):\n    STEP",
    "zip, the long one first": "for x in map(torch.cat, zip(a, short)):\n    STEP",
    "zip with a cycle": "for x in map(torch.cat, zip(a, itertools.cycle(short))):\n    STEP",
    "zip with itself": "for x in map(torch.cat, zip(a, a)):\n    STEP",
    "chain": "for x in itertools.chain(a, b):\n    STEP",
    "two loops": "for x in a:\n    STEP\nfor x in b:\n    STEP",
    "two passes": "for x in a:\n    STEP\nfor x in a:\n    STEP",
    "counted next": "it = iter(a)\nfor _ in range(run.steps_in_pass):\n    x = next(it)\n    STEP",
}
# What people do with the training loader besides training on it.
EXACT_ASIDES = {
    "nothing": "pass",
    "peek": "next(iter(a))",
    "peek in two lines": "look = iter(a)\nnext(look)",
    "peek with break": "for _ in a:\n    break",
    "unused iterator": "iter(a)",
    "state_dict": "a.state_dict()",
    "solo": "if devshim.is_main():\n    with devshim.solo(), torch.random.fork_rng():\n        list(a)",
}
OTHER_ASIDES = {
    "evaluate": "with torch.no_grad():\n    for _ in a:\n        pass",
    "evaluate two batches": "with torch.no_grad():\n    for _ in itertools.islice(a, 2):\n        pass",
    "evaluate in a comprehension": "with torch.no_grad():\n    sum(len(x) for x in a)",
    "evaluate with gradients": "for _ in a:\n    pass",
}
LOOKS = ["peek in two lines", "peek with break"]
PLACES = ["BEFORE_LOAD", "AFTER_LOAD", "EPOCH_START", "IN_STEP", "EPOCH_END"]

PROGRAM = """
def program(run, a, b, short):
    endless = (batch for _ in itertools.count() for batch in short)
    BEFORE_LOAD
    run.load()
    other = iter(short)
    AFTER_LOAD
    for epoch in range(FIRST_EPOCH, EPOCHS):
        EPOCH_START
        LOOP
        EPOCH_END
        run.end_epoch(epoch)
"""
STEP = "run.train(x)\nIN_STEP\nrun.save_point()"


class Case(NamedTuple):
    loop: str = "for"
    aside: str = "nothing"
    place: str = "IN_STEP"
    data: str = "shuffled"
    num_samples: int = 15
    steps: int | None = None
    accumulation: int | None = 1  # None is a loop that updates its weights by hand.
    is_trained: bool = True  # Without this, nothing tells devshim which pass is the training loop.
    counts_own_epochs: bool = False

    def source(self):
        first_epoch = "run.state['epoch']" if self.counts_own_epochs else "a.epoch"
        source = PROGRAM.replace("FIRST_EPOCH", first_epoch)
        source = fill(fill(source, "LOOP", (EXACT_LOOPS | OTHER_LOOPS)[self.loop]), "STEP", STEP)
        for place in PLACES:
            source = fill(source, place, (EXACT_ASIDES | OTHER_ASIDES)[self.aside] if place == self.place else "pass")
        return source

    def steps_in_pass(self):
        return self.steps or -(-self.num_samples // BATCH_SIZE)

    def is_covered(self):
        """Leave out the programs that make the very calls that another program, with another meaning, would make."""
        if not self.is_trained:
            is_simple = self.loop in EXACT_LOOPS and self.loop != "a peek for each step"
            return is_simple and self.aside in ("nothing", "peek", "unused iterator", "solo")
        if self.aside == "peek in two lines" and "StopIteration" in self.source():
            return False
        is_nested_in_next = self.place == "IN_STEP" and "next" in self.loop
        return not (is_nested_in_next and self.aside in ("evaluate with gradients", *LOOKS))

    def must_be_exact(self):
        if self.loop not in EXACT_LOOPS:
            return False
        if self.aside in LOOKS:  # One that takes a pass's last batch can't always be told from the end of an epoch.
            return self.steps_in_pass() > 1 and self.data != "stream"
        is_evaluation_after_training = self.aside != "evaluate with gradients" and self.place == "EPOCH_END"
        return self.aside in EXACT_ASIDES or is_evaluation_after_training

    def make_loader(self, num_samples):
        data = {
            "shuffled": DataLoader(range(num_samples), BATCH_SIZE, shuffle=True),
            "stream": DataLoader(Stream(num_samples), BATCH_SIZE),
            "list": list(torch.arange(num_samples).split(BATCH_SIZE)),
        }[self.data]
        return devshim.loader(data, shard=True, steps=self.steps)


def fill(source, marker, text):
    return re.sub(f"^( *){marker}$", lambda match: textwrap.indent(text, match[1]), source, flags=re.MULTILINE)


def delegate(batches):
    yield from batches


class Run:
    """What a program calls. It notes all that an unbroken run and a resumed one must have in common."""

    def __init__(self, case, path, save_at, caught):
        self.case = case
        self.path = path
        self.save_at = save_at
        self.caught = caught
        self.events = []
        self.at_save = None  # How many events and warnings there were.
        self.steps_in_pass = case.steps_in_pass()
        self.weight = devshim.replicate(torch.nn.Parameter(torch.zeros(1)))
        self.optimizer = torch.optim.SGD([self.weight])
        self.state = {"rng": devshim.seed(0), "epoch": 0, "steps": 0, "save points": 0}
        self.loaders = {name: case.make_loader(case.num_samples) for name in "ab"} | {"short": case.make_loader(8)}
        self.state |= self.loaders

    def load(self):
        devshim.load(self.path, into=self.state, missing_ok=True)

    def train(self, x):
        self.state["steps"] += 1
        if self.case.is_trained:
            devshim.backward(self.weight.mean(), weight=1)
        if self.case.is_trained and self.case.accumulation and self.state["steps"] % self.case.accumulation == 0:
            self.optimizer.step()
        self.events.append((sorted(devshim.gather(x).tolist()), self.loaders["a"].step, torch.rand(()).item()))

    def end_epoch(self, epoch):
        self.events.append(f"end of epoch {epoch}")
        self.state["epoch"] = epoch + 1
        self.save_point()

    def save_point(self):
        self.state["save points"] += 1
        # After a bare `next()`, a save in the last step looks like one after the loop, which is what it is taken for.
        is_last_counted_step = self.case.loop == "counted next" and self.events[-1][1] == self.steps_in_pass - 1
        if self.state["save points"] == self.save_at and not is_last_counted_step:
            devshim.save(self.state, self.path)
            self.at_save = len(self.events), len(self.caught)


def execute(_, case, path, save_at):
    namespace = {"torch": torch, "devshim": devshim, "itertools": itertools, "delegate": delegate, "EPOCHS": EPOCHS}
    exec(case.source(), namespace)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Run(case, path, save_at, caught)
        try:
            namespace["program"](run, **run.loaders)
        except StopIteration as error:
            assert "batches.step" in str(error)
            warnings.warn(str(error), stacklevel=1)
    return run.events, [str(warning.message) for warning in caught], run.at_save


cases = st.builds(
    Case,
    loop=st.sampled_from([*EXACT_LOOPS, *OTHER_LOOPS]),
    aside=st.sampled_from([*EXACT_ASIDES, *OTHER_ASIDES]),
    place=st.sampled_from(PLACES),
    data=st.sampled_from(["shuffled", "stream", "list"]),
    num_samples=st.sampled_from([15, 4, 8, 12, 19]),  # No last batch is so short that it joins its neighbour.
    steps=st.sampled_from([None, None, None, 1, 3, 4]),
    accumulation=st.sampled_from([1, 1, 3, None]),
    is_trained=st.sampled_from([True, True, True, False]),
    counts_own_epochs=st.booleans(),
).filter(Case.is_covered)
world_sizes = st.sampled_from([1, 2, 3])


def check(run_before, run_after, case, path, save_at):
    unbroken, unbroken_warnings, at_save = run_before(execute, case, path, save_at)[0]
    if at_save is None:
        return
    num_events, num_warnings = at_save
    resumed, resumed_warnings, _ = run_after(execute, case, path, None)[0]
    if case.must_be_exact():
        assert unbroken_warnings + resumed_warnings == []
    # A run that is killed after the save shows none of the later warnings.
    if not unbroken_warnings[:num_warnings] + resumed_warnings:
        assert resumed == unbroken[num_events:]


@given(cases, st.integers(1, 12), world_sizes, world_sizes)
def test_a_resumed_loop_equals_the_unbroken_one_or_has_warned(ranks_of, tmp_path_factory, case, save_at, before, after):
    note(case.source())
    path = tmp_path_factory.mktemp("loop") / "run.pt"
    check(ranks_of(World("cpu", before)).run, ranks_of(World("cpu", after)).run, case, path, save_at)
