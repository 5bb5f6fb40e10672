"""Estimates how much of a difference is only rounding, by running the call again on the CPU.

A run in float64 gives the true answer. More runs, with the inputs moved by tiny amounts, show how much the result
reacts to rounding. They are made only after a disagreement.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.log import log_and_ignore
from ._call import CallUnderTest, Results, is_inexact

_NUM_TRIALS = 4
# Both are in roundings of the input's dtype. The second is small enough for the result to move linearly with it, and
# still far above float64's own error.
_COARSE_NOISE = 8
_FINE_NOISE = 2.0**-12


class _Rerun(NamedTuple):
    """How to change the inputs for one more run."""

    in_float64: bool = True
    seed: int = 0
    coarse_noise: float = 0  # Added in the input's own dtype.
    fine_noise: float = 0  # Added in float64.


class RoundingEstimator:
    def __init__(self, call: CallUnderTest, draws_random_numbers: bool) -> None:
        self._call = call
        self._draws_random_numbers = draws_random_numbers
        self._results: dict[_Rerun, Results] = {}

    def true_value(self, name: str, shape: torch.Size) -> Tensor | None:
        """Return one result as computed in float64, or None if the call can't be run that way."""
        return self._result(name, shape, _Rerun())

    def expected_error(self, name: str, on_cpu: Tensor, true_value: Tensor) -> Tensor:
        """Return the error to expect in each element: the CPU's own, or the effect of rounding the inputs once more."""
        cpu_error = distance(on_cpu, true_value).nan_to_num(posinf=0)
        # The CPU gets some elements right by luck, so its typical error counts too, and its error on nearby inputs.
        estimates = [cpu_error, cpu_error[true_value != 0].median().nan_to_num().expand_as(cpu_error)]
        for seed in range(_NUM_TRIALS):
            estimates += self._error_on_nearby_inputs(name, on_cpu.shape, seed)
            estimates += self._sensitivity_to_rounding(name, true_value, seed)
        return torch.stack(estimates).amax(0)

    def _error_on_nearby_inputs(self, name: str, shape: torch.Size, seed: int) -> list[Tensor]:
        rounded = self._result(name, shape, _Rerun(in_float64=False, seed=seed, coarse_noise=_COARSE_NOISE))
        exact = self._result(name, shape, _Rerun(seed=seed, coarse_noise=_COARSE_NOISE))
        if rounded is None or exact is None:
            return []
        return [distance(rounded, exact).nan_to_num(posinf=0) / 4]

    def _sensitivity_to_rounding(self, name: str, true_value: Tensor, seed: int) -> list[Tensor]:
        near = self._result(name, true_value.shape, _Rerun(seed=seed, fine_noise=_FINE_NOISE))
        far = self._result(name, true_value.shape, _Rerun(seed=seed, fine_noise=4 * _FINE_NOISE))
        if near is None or far is None:
            return []
        small_change = distance(near, true_value)
        large_change = distance(far, true_value)
        # A jump, at a tie or a kink, doesn't grow with the noise, and is no excuse.
        is_linear = (large_change > 3 * small_change) & (large_change < 5 * small_change)
        return [(small_change / _FINE_NOISE).where(is_linear, 0)]

    def _result(self, name: str, shape: torch.Size, rerun: _Rerun) -> Tensor | None:
        if rerun not in self._results:
            self._results[rerun] = self._run(rerun)
        result = as_tensor(self._results[rerun].get(name))
        return widen(result) if isinstance(result, Tensor) and result.shape == shape else None

    def _run(self, rerun: _Rerun) -> Results:
        """Code that insists on its dtype, or whose draws depend on it, gives nothing. The tolerances alone judge it."""
        generator = torch.Generator().manual_seed(rerun.seed)

        def convert(tensor: Tensor) -> Tensor:
            noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64) * torch.finfo(tensor.dtype).eps
            if rerun.coarse_noise:
                tensor = tensor.mul_(1 + noise * rerun.coarse_noise / 2)
            if rerun.in_float64:
                tensor = widen(tensor).mul_(1 + noise * rerun.fine_noise / 2)
            return tensor

        if not self._draws_random_numbers:
            with log_and_ignore("run the call again with other inputs", Exception):
                return self._call.run("cpu", convert)
        return {}


def as_tensor(value: Any) -> Any:
    """Return floats, arrays and sparse tensors as dense tensors, and anything else as it is."""
    if isinstance(value, float) or is_array(value) or is_numpy_scalar(value):
        return torch.tensor(value)
    return value.to_dense() if isinstance(value, Tensor) else value


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor.long()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the absolute difference. It is zero for two NaNs or equal infinities, and infinite for one NaN."""
    gaps = (first - second).to(torch.promote_types(first.dtype, torch.float64)).abs()
    are_equal = (first == second) | (first.isnan() & second.isnan())
    return gaps.nan_to_num(math.inf, math.inf).masked_fill(are_equal, 0)
