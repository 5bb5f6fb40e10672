"""Compares two results: a backend's with the CPU's, or several ranks' with one's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._call import CallUnderTest, Results, is_inexact
from ._rounding import RoundingEstimator, as_tensor, distance, widen


class _Tolerance(NamedTuple):
    default: float  # For both rtol and atol.
    error_factor: int  # How many times the expected rounding error is allowed on top.


_EXACT = _Tolerance(0.0, 0)
_TOLERANCES = {
    torch.float64: _Tolerance(1e-7, 16),
    torch.float32: _Tolerance(1e-5, 16),
    torch.float16: _Tolerance(2e-3, 8),
    torch.bfloat16: _Tolerance(1.6e-2, 8),
}


class Mismatch(NamedTuple):
    name: str  # The result's.
    description: str


class CpuReference:
    """The call's results on the CPU. `rtol` and `atol` are those of `assert_parity`."""

    def __init__(self, call: CallUnderTest, rtol: float | None, atol: float | None) -> None:
        self.call = call
        self.rtol = rtol
        self.atol = atol
        self.results = call.run("cpu")
        self.draws_random_numbers = not torch.equal(call.rng_state, torch.get_rng_state())
        self._rounding = RoundingEstimator(call, self.draws_random_numbers)

    def first_mismatch(self, backend: str, results: Results) -> Mismatch | None:
        if not self.call.trace_submodules and results.keys() > self.results.keys():
            return Mismatch(min(results.keys() - self.results.keys()), "cpu has nothing there.")
        for name, on_cpu in self.results.items():
            if name not in results:
                return Mismatch(name, f"{backend} has nothing there.")
            if description := self._compare(name, as_tensor(on_cpu), as_tensor(results[name]), backend):
                return Mismatch(name, description)
        return None

    def _compare(self, name: str, on_cpu: Any, on_backend: Any, backend: str) -> str | None:
        if not is_same_kind_of_tensor(on_cpu, on_backend):
            return describe_other_kind(on_cpu, on_backend, ("cpu", backend))
        tolerance = _TOLERANCES.get(on_cpu.dtype.to_real(), _EXACT)
        return self._compare_values(name, widen(on_cpu), widen(on_backend), tolerance, backend)

    def _compare_values(
        self, name: str, on_cpu: Tensor, on_backend: Tensor, tolerance: _Tolerance, backend: str
    ) -> str | None:
        rtol = tolerance.default if self.rtol is None else self.rtol
        atol = tolerance.default if self.atol is None else self.atol
        is_wrong = find_wrong(on_cpu, on_backend, rtol, atol)
        if not is_wrong.any():
            return None
        true_value = self._rounding.true_value(name, on_cpu.shape)
        if true_value is not None and self.rtol is None and self.atol is None:
            is_wrong &= ~self._is_only_rounding(name, on_cpu, on_backend, true_value, tolerance)
            if not is_wrong.any():
                return None

        gap = describe_gap(on_cpu, on_backend, is_wrong, ("cpu", backend))
        description = f"{gap}, with rtol={rtol:g} and atol={atol:g}."
        if true_value is None or tolerance is _EXACT:
            return description
        worst = _position_of_max(distance(on_backend, on_cpu).where(is_wrong, -1))
        cpu_is_further = distance(on_cpu, true_value)[worst] > distance(on_backend, true_value)[worst]
        further = "cpu" if cpu_is_further else backend
        return f"{description} In float64 it is {_format(true_value[worst])}, so {further} is further from the truth."

    def _is_only_rounding(
        self, name: str, on_cpu: Tensor, on_backend: Tensor, true_value: Tensor, tolerance: _Tolerance
    ) -> Tensor:
        allowed_error: Tensor | float = 0.0
        if tolerance is not _EXACT:
            expected_error = self._rounding.expected_error(name, on_cpu, true_value)
            allowed_error = tolerance.default * (1 + true_value.abs()) + tolerance.error_factor * expected_error
        # A NaN or an infinity on one side only is never rounding.
        are_finite = on_cpu.isfinite() & on_backend.isfinite() & true_value.isfinite()
        return (distance(on_backend, true_value) <= allowed_error) & are_finite


def default_tolerance(dtype: torch.dtype) -> float:
    """Return the default of both `rtol` and `atol`."""
    return _TOLERANCES.get(dtype.to_real(), _EXACT).default


def is_same_kind_of_tensor(expected: Any, actual: Any) -> bool:
    are_tensors = isinstance(expected, Tensor) and isinstance(actual, Tensor)
    return are_tensors and (expected.dtype, expected.shape) == (actual.dtype, actual.shape)


def describe_other_kind(expected: Any, actual: Any, names: tuple[str, str]) -> str | None:
    """Say how two values differ that can't be compared element by element, or return None if they are equal."""
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        aspect = "dtype" if expected.dtype != actual.dtype else "shape"
        return f"Its {aspect} is {getattr(expected, aspect)} on {names[0]} and {getattr(actual, aspect)} on {names[1]}."
    if type(expected) is type(actual) and expected == actual:
        return None
    return f"It is {expected!r} on {names[0]} and {actual!r} on {names[1]}."


def find_wrong(expected: Tensor, actual: Tensor, rtol: float, atol: float) -> Tensor:
    if rtol == atol == 0 and not is_inexact(expected):
        return actual != expected  # `isclose` would round large integers.
    return ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)


def describe_gap(expected: Tensor, actual: Tensor, is_wrong: Tensor, names: tuple[str, str]) -> str:
    """Say how many elements differ, and what the two sides in `names` give for the worst of them."""
    gaps = distance(actual, expected)
    worst = _position_of_max(gaps.where(is_wrong, -1))
    return (
        f"{int(is_wrong.sum())} of {expected.numel()} elements differ. At {list(worst)}, {names[0]} gives "
        f"{_format(expected[worst])} and {names[1]} gives {_format(actual[worst])}: off by {gaps[worst]:.3g}"
    )


def _position_of_max(tensor: Tensor) -> tuple[int, ...]:
    if tensor.ndim == 0:
        return ()
    return tuple(map(int, torch.unravel_index(tensor.argmax(), tensor.shape)))


def _format(element: Tensor) -> str:
    return f"{element.item():.8g}" if is_inexact(element) else str(element.item())
