"""Tells a real difference from rounding."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from .. import _tree
from ._run import Subject, is_inexact

# rtol and atol in one, and how many times the estimated rounding error is allowed. Other dtypes must be exact.
_TOLERANCES = {
    torch.float64: (1e-7, 16),
    torch.float32: (1e-5, 16),
    torch.float16: (2e-3, 8),
    torch.bfloat16: (1.6e-2, 8),
}
_NUDGE = 2.0**-12  # of one rounding: small enough to stay linear, and far above float64's own error


class Reference:
    """The CPU's results. The float64 runs that judge a disagreement are made only when there is one."""

    def __init__(self, subject: Subject, rtol: float | None, atol: float | None) -> None:
        self.subject, self.rtol, self.atol = subject, rtol, atol
        self.results = subject.run("cpu")
        self.random = not torch.equal(subject.random_state, torch.get_rng_state())
        self._reruns: dict[tuple[float, ...], dict[str, Any]] = {}

    def first_difference(self, backend: str, results: dict[str, Any]) -> tuple[str, str] | None:
        """What differs first, and how."""
        if not self.subject.trace and results.keys() > self.results.keys():
            return min(results.keys() - self.results.keys()), "cpu has nothing there."
        for name, expected in self.results.items():
            if name not in results:
                return name, f"{backend} has nothing there."
            if how := self._difference(name, _as_tensor(expected), _as_tensor(results[name]), backend):
                return name, how
        return None

    def _difference(self, name: str, cpu: Any, other: Any, backend: str) -> str | None:
        if not isinstance(cpu, Tensor) or not isinstance(other, Tensor):
            # An object that defines no equality, such as a model's cache, is matched by its type alone.
            same = type(cpu) is type(other) and (cpu.__eq__(other) is NotImplemented or cpu == other)
            return None if same else f"It is {cpu!r} on cpu and {other!r} on {backend}."
        for aspect in ("dtype", "shape"):
            if getattr(cpu, aspect) != getattr(other, aspect):
                return f"Its {aspect} is {getattr(cpu, aspect)} on cpu and {getattr(other, aspect)} on {backend}."
        default, roundings = _TOLERANCES.get(cpu.dtype.to_real(), (0.0, 0))
        rtol, atol = (default if given is None else given for given in (self.rtol, self.atol))
        cpu, other = _widened(cpu), _widened(other)
        wrong = ~torch.isclose(other, cpu, rtol, atol, equal_nan=True) if rtol or atol or default else other != cpu
        if not wrong.any():
            return None
        truth = self._again(name, cpu)
        if truth is not None and self.rtol is None and self.atol is None:
            allowed = default * (1 + truth.abs()) + roundings * self._rounding(name, cpu, truth) if default else 0
            # A NaN or an infinity on one side only is never rounding.
            wrong &= ~((_distance(other, truth) <= allowed) & cpu.isfinite() & other.isfinite() & truth.isfinite())
            if not wrong.any():
                return None
        gaps = _distance(other, cpu)
        at = tuple(map(int, torch.unravel_index(gaps.where(wrong, -1).argmax(), cpu.shape))) if cpu.dim() else ()
        how = (
            f"{int(wrong.sum())} of {cpu.numel()} elements differ. At {list(at)}, cpu gives {_shown(cpu[at])} and "
            f"{backend} gives {_shown(other[at])}: off by {gaps[at]:.3g}, with rtol={rtol:g} and atol={atol:g}."
        )
        if truth is None or not default:
            return how
        further = "cpu" if _distance(cpu, truth)[at] > _distance(other, truth)[at] else backend
        return f"{how} In float64 it is {_shown(truth[at])}, so {further} is further from the truth."

    def _rounding(self, name: str, cpu: Tensor, truth: Tensor) -> Tensor:
        """The error to expect: the CPU's own, or the effect of rounding each input once more."""
        error = _distance(cpu, truth).nan_to_num(posinf=0)
        # The CPU gets some elements right by luck, so its typical error counts too, and that on nearby inputs.
        estimates = [error, error[truth != 0].median().nan_to_num().expand_as(error)]
        for seed in range(4):
            rough, exact = (self._again(name, cpu, seed, wide, shake=8) for wide in (False, True))
            near, far = (self._again(name, cpu, seed, nudge=nudge) for nudge in (_NUDGE, 4 * _NUDGE))
            if rough is not None and exact is not None:
                estimates.append(_distance(rough, exact).nan_to_num(posinf=0) / 4)
            if near is not None and far is not None:
                small, large = _distance(near, truth), _distance(far, truth)
                # A jump, at a tie or a kink, does not grow with the nudge, and is no excuse.
                estimates.append((small / _NUDGE).where((large > 3 * small) & (large < 5 * small), 0))
        return torch.stack(estimates).amax(0)

    def _again(
        self, name: str, like: Tensor, seed: int = 0, wide: bool = True, shake: float = 0, nudge: float = 0
    ) -> Tensor | None:
        """The CPU's result with inputs moved by `shake` roundings in their dtype, and by `nudge` in float64."""
        generator, key = torch.Generator().manual_seed(seed), (seed, wide, shake, nudge)

        def convert(tensor: Tensor) -> Tensor:
            noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64) * torch.finfo(tensor.dtype).eps
            tensor = tensor.mul_(1 + noise * shake / 2) if shake else tensor
            return _widened(tensor).mul_(1 + noise * nudge / 2) if wide else tensor

        if key not in self._reruns:
            self._reruns[key] = {}
            # Code that insists on its dtype, or whose draws depend on it, is judged by the tolerances alone.
            with contextlib.suppress(Exception):
                self._reruns[key] = {} if self.random else self.subject.run("cpu", convert)
        found = _as_tensor(self._reruns[key].get(name))
        return _widened(found) if isinstance(found, Tensor) and found.shape == like.shape else None


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float) or _tree.is_array(value) or _tree.is_numpy_scalar(value):
        return torch.tensor(value)
    return value.to_dense() if isinstance(value, Tensor) else value


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor.long()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero for two NaNs or equal infinities, and infinite for one NaN."""
    gaps = (a - b).to(torch.promote_types(a.dtype, torch.float64)).abs()
    return gaps.nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _shown(element: Tensor) -> str:
    return f"{element.item():.8g}" if is_inexact(element) else str(element.item())
