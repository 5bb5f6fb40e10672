"""Reads `differences.json`: the operators that are known to give another answer than the CPU's."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any


@dataclasses.dataclass(frozen=True)
class Difference:
    """One row of the table. `call`, `inputs` and `workaround` are Python, with the names `torch`, `F` and `nn`."""

    name: str
    backend: str
    summary: str
    call: str
    inputs: dict[str, str]  # The smallest that show the difference.
    aspect: str  # "output", or the name of the input whose gradient differs.
    on_cpu: str
    on_backend: str
    workaround: str | None = None
    warn_for: Sequence[str] = ()  # The torch functions in which ordinary inputs reach the difference.
    # The kinds of input that the kernel tests leave out because of it, and for which kernels.
    excludes: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @property
    def in_gradient(self) -> bool:
        return self.aspect != "output"

    @property
    def finding(self) -> str:
        """The sentence that `check()` reports."""
        hint = f"write `{self.workaround}`" if self.workaround else "run it on the CPU"
        return f"{self.name} is known to differ on {self.backend}. {self.summary} In place of `{self.call}`, {hint}."


@functools.cache
def table() -> tuple[Difference, ...]:
    rows = json.loads(resources.files(__package__).joinpath("differences.json").read_text(encoding="utf-8"))
    return tuple(Difference(**row) for row in rows)


def reached_by(backend: str, function: Callable[..., Any]) -> Difference | None:
    """Return the difference that ordinary inputs reach in `function`, as a `TorchFunctionMode` sees it."""
    return _by_backend_and_function().get((backend, getattr(function, "__name__", "")))


@functools.cache
def _by_backend_and_function() -> dict[tuple[str, str], Difference]:
    return {(row.backend, name): row for row in table() for name in row.warn_for}
