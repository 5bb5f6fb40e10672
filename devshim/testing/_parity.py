"""`assert_parity`: which backends to run, and what to say when one differs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import _backends
from .._utils.errors import BackendError
from ._call import CallUnderTest
from ._compare import CpuReference


def assert_parity(
    fn: Callable[..., Any],
    *args: Any,
    backends: str | Iterable[str] | None = None,
    grad: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Run a function or a module on the CPU and on other backends, and compare what they produce.

    Each run gets copies of the inputs. Outputs, dtypes, gradients and a module's buffers are compared. An output
    that is an object, such as a distribution, is compared by its contents. TF32 is off during the call.

    Args:
        fn: A function, a module, or a module's method.
        *args: Its positional arguments, with tensors on any device.
        backends: The backends to compare with the CPU. The default is all that can run here.
        grad: Whether to compare gradients too, under a random cotangent.
        rtol: The relative tolerance. If you pass neither tolerance, they follow the dtype, and a run in float64
            excuses what is only rounding. One that you pass is final.
        atol: The absolute tolerance.
        kwargs: Keyword arguments for `fn`.

    Raises:
        AssertionError: A backend differs. The message says in what, where, and by how much. For a module, it names
            the first submodule that differs.
        BackendError: There is no backend to compare the CPU with.
        TypeError: The output holds something that can't be compared, such as a generator.

    Example:
        >>> if len(devshim.testing.backends()) > 1:
        ...     devshim.testing.assert_parity(torch.nn.Linear(4, 2), torch.randn(8, 4))
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass a function or a module, and then its inputs.")
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise ValueError(f"rtol is {rtol} and atol is {atol}. Pass numbers that are not negative, or None.")
    other_backends = _backends_to_compare(backends)
    with (
        torch.random.fork_rng(devices=[]),
        _backends.full_precision(),
        torch.set_grad_enabled(grad or torch.is_grad_enabled()),
        # Autograd's threads are made at the first backward pass, so there would be none for a device started later.
        torch.autograd.set_multithreading_enabled(False),
    ):
        reference = CpuReference(CallUnderTest(fn, args, dict(kwargs or {}), grad), rtol, atol)
        failures = [failure for backend in other_backends if (failure := _compare_with(reference, backend))]
    if failures:
        raise AssertionError("\n\n".join(failures))


def _backends_to_compare(requested: str | Iterable[str] | None) -> list[str]:
    if requested is None:
        requested = _backends.available_backends()
    names = [requested] if isinstance(requested, str) else list(requested)
    cpu = _backends.get_backend("cpu")
    others = [backend.name for backend in map(_backends.get_backend, names) if backend is not cpu]
    if not others:
        raise BackendError(
            f"assert_parity has nothing to compare the CPU with: the backends are {names}. Name another in backends=. "
            "XLA runs on any Linux machine after: pip install 'devshim[xla]'."
        )
    return others


def _compare_with(reference: CpuReference, backend: str) -> str | None:
    """Return the failure message for this backend, or None if it agrees with the CPU."""
    try:
        results = reference.call.run(backend)
    except BackendError:
        raise
    except Exception as error:
        raise AssertionError(f"{backend} raises where cpu does not: {type(error).__name__}: {error}") from error
    mismatch = reference.first_mismatch(backend, results)
    if mismatch is None:
        return None
    lines = [f"{backend} differs from cpu in {mismatch.name}. {mismatch.description}"]
    if reference.call.find(torch.nn.Module):
        traced_call = dataclasses.replace(reference.call, trace_submodules=True)
        traced_reference = CpuReference(traced_call, reference.rtol, reference.atol)
        first = traced_reference.first_mismatch(backend, traced_call.run(backend))
        if first and first.name not in reference.results and first.name not in results:
            lines.append(f"The first submodule that differs is {first.name}. {first.description}")
    if reference.draws_random_numbers:
        lines.append("The code draws random numbers, which differ by device. Call .eval(), or pass the noise in.")
    return "\n".join(lines)
