"""`assert_parity`: which backends to run, and what to say when one differs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import _backends
from .._errors import BackendError
from ._compare import Reference
from ._run import Subject


def assert_parity(
    fn: Callable[..., Any],
    *args: Any,
    backends: str | Iterable[str] | None = None,
    grad: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Runs `fn(*args, **kwargs)` on the CPU and on each other backend, on copies, and compares what they produce.

    `fn` is a function, a module or a module's method. Outputs, dtypes, gradients and buffers are compared.
    By default, a float64 run excuses what is only rounding. An `rtol` or `atol` that you pass is final.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass a function or a module, and then its inputs.")
    if not all(given is None or given >= 0 for given in (rtol, atol)):
        raise ValueError(f"rtol is {rtol} and atol is {atol}. Pass numbers that are not negative, or None.")
    others = _other_backends(backends)
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(grad or torch.is_grad_enabled()):
        reference = Reference(Subject(fn, args, dict(kwargs or {}), grad), rtol, atol)
        failures = [failure for backend in others if (failure := _failure(reference, backend))]
    if failures:
        raise AssertionError("\n\n".join(failures))


def _other_backends(names: str | Iterable[str] | None) -> list[str]:
    asked = _backends.available() if names is None else [names] if isinstance(names, str) else list(names)
    if others := [backend.name for backend in map(_backends.named, asked) if backend is not _backends.named("cpu")]:
        return others
    raise BackendError(
        f"assert_parity has nothing to compare the CPU with: the backends are {asked}. Name another in backends=. "
        "XLA runs on any Linux machine after: pip install 'devshim[xla]'."
    )


def _failure(reference: Reference, backend: str) -> str | None:
    try:
        results = reference.subject.run(backend)
    except BackendError:
        raise
    except Exception as error:
        raise AssertionError(f"{backend} raises where cpu does not: {type(error).__name__}: {error}") from error
    if not (found := reference.first_difference(backend, results)):
        return None
    lines = [f"{backend} differs from cpu in {found[0]}. {found[1]}"]
    if reference.subject.leaves(torch.nn.Module):
        traced = dataclasses.replace(reference.subject, trace=True)
        first = Reference(traced, reference.rtol, reference.atol).first_difference(backend, traced.run(backend))
        if first and first[0] not in reference.results | results:
            lines.append(f"The first submodule that differs is {first[0]}. {first[1]}")
    if reference.random:
        lines.append("The code draws random numbers, which differ by device. Call .eval(), or pass the noise in.")
    return "\n".join(lines)
