"""Reads the table of operators that are known to give another answer than the CPU's."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any


@dataclasses.dataclass(frozen=True)
class Difference:
    """One row of `differences.json`. `call`, `inputs` and `workaround` are Python, with `torch`, `F` and `nn`."""

    name: str
    backend: str
    summary: str
    call: str
    inputs: dict[str, str]  # the smallest that show it
    aspect: str  # "output", or the name of the input whose gradient differs
    on_cpu: str
    on_backend: str
    workaround: str | None = None
    warn_for: Sequence[str] = ()  # the torch functions in which ordinary inputs reach it
    # The kinds of input that the kernel suite leaves out because of it, and for which kernels.
    excludes: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @property
    def in_gradient(self) -> bool:
        return self.aspect != "output"

    @property
    def finding(self) -> str:
        """The sentence for `check()`, with its cure."""
        cure = f"write `{self.workaround}`" if self.workaround else "run it on the CPU"
        return f"{self.name} is known to differ on {self.backend}. {self.summary} In place of `{self.call}`, {cure}."


@functools.cache
def table() -> tuple[Difference, ...]:
    rows = json.loads(resources.files(__package__).joinpath("differences.json").read_text(encoding="utf-8"))
    return tuple(Difference(**row) for row in rows)


def reached_by(backend: str, function: Callable[..., Any]) -> Difference | None:
    """The difference that ordinary inputs reach when `function`, as a `TorchFunctionMode` sees it, runs there."""
    return _warnings().get((backend, getattr(function, "__name__", "")))


@functools.cache
def _warnings() -> dict[tuple[str, str], Difference]:
    return {(entry.backend, name): entry for entry in table() for name in entry.warn_for}
