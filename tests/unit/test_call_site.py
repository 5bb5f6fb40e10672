"""The loader reads its caller's bytecode, which changes with each version of Python."""

import itertools
import sys

import pytest
import torch

from devshim._data.call_site import CallSite, Consumer


class Spy:
    """An iterable of two items, which notes how it is used."""

    def __iter__(self):
        self.site = CallSite.of(sys._getframe(1))
        return SpyIterator(self)


class SpyIterator:
    def __init__(self, spy):
        self.spy = spy
        self.items = iter(range(2))

    def __iter__(self):
        return self

    def __next__(self):
        vars(self.spy).setdefault("consumer", Consumer.of(sys._getframe(1)))
        return next(self.items)


def wrap(items):
    yield from items


LONG_BODY = "    y = x + 1\n" * 200  # Its jumps need a prefix.
USES = {
    "next(iter(data))": "is_peek",
    "x = next(iter(loaders['train']))": "is_peek",
    "it = iter(data)\nnext(it)": "may_take_one_batch",
    "it = iter(data)\nnext(it, None)": "expects_stop",
    "it = iter(data)\ntry:\n    next(it)\nexcept StopIteration:\n    pass": "expects_stop",
    "it = wrap(data)\nnext(it)": "expects_stop",
    "next(itertools.cycle(data))": "is_cycled",
    "for x in data:\n    pass": "is_for_loop expects_stop is_evaluation",
    "for x in data:\n    if x:\n        break": "is_for_loop expects_stop is_evaluation",
    f"for x in data:\n{LONG_BODY}": "is_for_loop expects_stop is_evaluation",
    "for i, x in enumerate(wrap(data)):\n    pass": "is_for_loop expects_stop is_evaluation",
    "[x for x in data]": "is_for_loop expects_stop is_evaluation",
    "for x in data:\n    break": "is_for_loop expects_stop is_evaluation may_take_one_batch",
    f"for x in wrap(data):\n{LONG_BODY}    break": "is_for_loop expects_stop is_evaluation may_take_one_batch",
    "sum(x for x in data)": "expects_stop is_evaluation",
    "list(data)": "is_evaluation",
}


@pytest.mark.parametrize(("source", "expected"), USES.items(), ids=[source[:40] for source in USES])
def test_how_the_data_is_used(source, expected):
    in_function = "def use(data):\n    " + source.replace("\n", "\n    ") + "\nuse(data)"
    for program in (source, in_function):
        code = compile(program, "<test>", "exec")
        for _ in range(12):  # Python specializes the instructions of code that runs often.
            spy = Spy()
            with torch.no_grad():
                exec(code, {"data": spy, "loaders": {"train": spy}, "wrap": wrap, "itertools": itertools})
            facts = spy.site._asdict() | spy.consumer._asdict()
            assert {name for name, value in facts.items() if value is True} == set(expected.split())
