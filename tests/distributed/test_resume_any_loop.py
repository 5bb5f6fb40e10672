"""A random loop, stopped at a random save and resumed on a random world size, equals the unbroken run or raises.

Only the loops in `MAY_RAISE` may raise. For a longer search, run this file with `--hypothesis-profile=deep`.
"""

import itertools
import re
import textwrap
from typing import NamedTuple

import torch
from hypothesis import example, given, note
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
    "wrapper class": "for x in Wrapper(a):\n    STEP",
    "generator under no_grad": "for x in without_gradients(a):\n    STEP",
    "zip in a variable": "pairs = zip(a, b)\nfor x in map(torch.cat, pairs):\n    STEP",
    "zip, the short one first": "for x in map(torch.cat, zip(short, a)):\n    STEP",
    "zip, the long one first": "for x in map(torch.cat, zip(a, short)):\n    STEP",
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
MAY_RAISE = {
    "islice": "for x in itertools.islice(a, 2):\n    STEP",
    "break": "for i, x in enumerate(a):\n    STEP\n    if i == 1:\n        break",
    "zip with a range": "for _, x in zip(range(2), a):\n    STEP",
    "zip with a cycle": "for x in map(torch.cat, zip(a, itertools.cycle(short))):\n    STEP",
    "zip with itself": "for x in map(torch.cat, zip(a, a)):\n    STEP",
    "chain": "for x in itertools.chain(a, b):\n    STEP",
    "two loops": "for x in a:\n    STEP\nfor x in b:\n    STEP",
    "two passes": "for x in a:\n    STEP\nfor x in a:\n    STEP",
    "counted next": "it = iter(a)\nfor _ in range(run.steps_in_pass):\n    x = next(it)\n    STEP",
}
# What people do with the training loader besides training on it.
ASIDES = {
    "nothing": "pass",
    "peek": "next(iter(a))",
    "peek in two lines": "look = iter(a)\nnext(look)",
    "peek with enumerate": "next(enumerate(a))",
    "peek with break": "for _ in a:\n    break",
    "unused iterator": "iter(a)",
    "state_dict": "a.state_dict()",
    "solo": "if devshim.is_main():\n    with devshim.solo(), torch.random.fork_rng():\n        list(a)",
    "evaluate": "with torch.no_grad():\n    for _ in a:\n        pass",
    "evaluate two batches": "with torch.no_grad():\n    for _ in itertools.islice(a, 2):\n        pass",
    "evaluate in a comprehension": "with torch.no_grad():\n    sum(len(x) for x in a)",
    "evaluate with gradients": "for _ in a:\n    pass",
    "evaluate another loader": "for _ in run.validation:\n    pass",
}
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
    saves_generators: bool = True
    counts_own_epochs: bool = False

    def source(self):
        first_epoch = "run.state['epoch']" if self.counts_own_epochs else "a.epoch"
        source = PROGRAM.replace("FIRST_EPOCH", first_epoch)
        source = fill(fill(source, "LOOP", (EXACT_LOOPS | MAY_RAISE)[self.loop]), "STEP", STEP)
        for place in PLACES:
            source = fill(source, place, ASIDES[self.aside] if place == self.place else "pass")
        return source

    def steps_in_pass(self):
        return self.steps or -(-self.num_samples // BATCH_SIZE)

    def is_covered(self):
        """Leave out the programs that make the very calls that another program, with another meaning, would make."""
        if self.loop == "zip in a variable" and self.data == "stream":
            return False  # The second stream's pass is held, and nothing shows that it is over.
        if self.loop == "zip with a cycle" and self.steps_in_pass() == 1:
            return False  # The pass that shows the fault is the last that its loader is asked for.
        # An iterator that gives one batch, is kept, and is followed by training, is a training pass.
        return not (self.aside == "peek in two lines" and self.loop in ("chain", "two loops", "zip with a cycle"))

    def may_shuffle_anew(self, saved_in):
        """Whether the resumed run may draw what the unbroken one didn't, or the reverse."""
        if self.loop in ("break", "islice", "zip with a range") and self.data == "generator":
            return True  # A sampler draws once more if it is asked for its end, as the shorter resumed pass is.
        if self.aside == "solo" and isinstance(saved_in, str):
            return True  # Its `fork_rng` brings back the draw of `other`, which the loader has just undone.
        # After one epoch, nothing shows whether the passes that the program began with will come again.
        is_first_epoch = saved_in == "end of epoch 0" or (self.loop in MAY_RAISE and isinstance(saved_in, str))
        return self.place == "EPOCH_START" and is_first_epoch

    def make_loader(self, num_samples):
        generator = torch.Generator().manual_seed(num_samples)
        data = {
            "shuffled": lambda: DataLoader(range(num_samples), BATCH_SIZE, shuffle=True),
            "generator": lambda: DataLoader(range(num_samples), BATCH_SIZE, shuffle=True, generator=generator),
            "workers": lambda: DataLoader(range(num_samples), BATCH_SIZE, shuffle=True, num_workers=1),
            "sampler": lambda: DataLoader(range(num_samples), BATCH_SIZE, sampler=DrawsEach(num_samples)),
            "stream": lambda: DataLoader(Stream(num_samples), BATCH_SIZE),
            "list": lambda: list(torch.arange(num_samples).split(BATCH_SIZE)),
        }[self.data]()
        return devshim.loader(data, shard=True, steps=self.steps)


class DrawsEach:
    """A sampler that draws between the loop's own draws."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return (torch.randint(self.length, ()).item() for _ in range(self.length))


class Wrapper:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        self.iterator = iter(self.batches)
        return self

    def __next__(self):
        return next(self.iterator)


@torch.no_grad()
def without_gradients(batches):
    yield from batches


def fill(source, marker, text):
    return re.sub(f"^( *){marker}$", lambda match: textwrap.indent(text, match[1]), source, flags=re.MULTILINE)


def delegate(batches):
    yield from batches


class Run:
    """What a program calls. It notes all that an unbroken run and a resumed one must have in common."""

    def __init__(self, case, path, save_at):
        self.case = case
        self.path = path
        self.save_at = save_at
        self.events = []
        self.events_at_save = None
        self.steps_in_pass = case.steps_in_pass()
        self.weight = devshim.replicate(torch.nn.Parameter(torch.zeros(1)))
        self.optimizer = torch.optim.SGD([self.weight])
        generators = devshim.seed(0)
        self.state = {"epoch": 0, "steps": 0, "save points": 0} | ({"rng": generators} if case.saves_generators else {})
        self.loaders = {name: case.make_loader(case.num_samples) for name in "ab"} | {"short": case.make_loader(8)}
        self.validation = devshim.loader(DataLoader(range(8), BATCH_SIZE))
        self.state |= self.loaders

    def load(self):
        devshim.load(self.path, into=self.state, missing_ok=True)

    def train(self, x):
        self.state["steps"] += 1
        devshim.backward(self.weight.mean(), weight=1)
        if self.case.accumulation and self.state["steps"] % self.case.accumulation == 0:
            self.optimizer.step()
        dropout = torch.rand(()).item()
        samples = sorted(devshim.gather(x).tolist())
        self.events.append((samples, self.loaders["a"].step, dropout if self.case.saves_generators else None))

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
            self.events_at_save = len(self.events)


def execute(_, case, path, save_at):
    """Returns the events, how many came before the save, and the error that ended the run."""
    helpers = {function.__name__: function for function in (delegate, without_gradients, Wrapper)}
    namespace = {"torch": torch, "devshim": devshim, "itertools": itertools, "EPOCHS": EPOCHS} | helpers
    exec(case.source(), namespace)
    run = Run(case, path, save_at)
    try:
        namespace["program"](run, **run.loaders)
    except (devshim.CheckpointError, StopIteration) as error:
        assert re.search("steps=|batches.step|loader|between epochs", str(error))
        return run.events, run.events_at_save, str(error)
    return run.events, run.events_at_save, None


cases = st.builds(
    Case,
    loop=st.sampled_from([*EXACT_LOOPS, *MAY_RAISE]),
    aside=st.sampled_from(list(ASIDES)),
    place=st.sampled_from(PLACES),
    data=st.sampled_from(["shuffled", "generator", "sampler", "stream", "list"] * 4 + ["workers"]),
    num_samples=st.sampled_from([15, 4, 8, 12, 19]),  # No last batch is so short that it joins its neighbour.
    steps=st.sampled_from([None, None, None, 1, 3, 4]),
    accumulation=st.sampled_from([1, 1, 3, None]),
    saves_generators=st.booleans(),
    counts_own_epochs=st.booleans(),
).filter(Case.is_covered)
world_sizes = st.sampled_from([1, 2, 3])


def outline(events):
    return [event if isinstance(event, str) else (len(event[0]), event[1]) for event in events]


def check(run_before, run_after, case, path, save_at):
    unbroken, num_events, first_error = run_before(execute, case, path, save_at)[0]
    assert first_error is None or case.loop in MAY_RAISE, first_error
    if num_events is None:
        return
    # The run may have been killed after the save, so an error that it would have met later is no excuse.
    resumed, _, error = run_after(execute, case, path, None)[0]
    assert error is None or case.loop in MAY_RAISE, error
    if error is None:
        expected = (
            unbroken[num_events:]
            if first_error is None
            else run_before(execute, case, f"{path}0", None)[0][0][num_events:]
        )
        compared = outline if case.may_shuffle_anew(unbroken[num_events - 1]) else list
        assert compared(resumed) == compared(expected)


@given(cases, st.integers(1, 12), world_sizes, world_sizes)
@example(Case(aside="evaluate", place="AFTER_LOAD"), 5, 1, 1)
@example(Case(aside="evaluate another loader", place="EPOCH_START"), 10, 1, 2)
@example(Case("wrapper class", "peek with enumerate", "AFTER_LOAD"), 4, 2, 1)
@example(Case("generator under no_grad", "peek in two lines", "AFTER_LOAD", "workers"), 2, 1, 1)
def test_a_resumed_loop_equals_the_unbroken_one_or_raises(ranks_of, tmp_path_factory, case, save_at, before, after):
    note(case.source())
    path = tmp_path_factory.mktemp("loop") / "run.pt"
    check(ranks_of(World("cpu", before)).run, ranks_of(World("cpu", after)).run, case, path, save_at)
