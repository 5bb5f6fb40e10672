"""`assert_same_on_ranks`."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._backends import full_precision
from .._launch import spawn
from .._ops.to_device import to_device
from .._parallel import reduce_gradients, replicate
from .._runtime import Call, current_context
from .._runtime.world import solo
from .._utils import pytree
from .._utils.arguments import check_int
from ._call import is_inexact, random_cotangents
from ._compare import default_tolerance, describe_gap, describe_other_kind, find_wrong, is_same_kind_of_tensor
from ._outputs import flatten_outputs
from ._rounding import as_tensor, widen

_RANDOM_HINT = "The module draws random numbers, which differ by rank. Call .eval(), or pass the noise in."
_MIXING_HINT = "A result that depends on other samples of the batch needs devshim.gather() or devshim.reduce()."


def assert_same_on_ranks(
    module: nn.Module,
    *batch: Any,
    nprocs: int = 3,
    backend: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run a module on a whole batch on one rank, and on its shares on several, and compare what they produce.

    The outputs, the reduced gradients and the buffers are compared. An output with one row for each sample is joined
    over the ranks. Any other, such as a loss, must be the whole batch's on every rank, or else be a mean or a sum over
    the rank's own samples. The module is not changed, and TF32 is off during the call.

    Args:
        module: The module. It is called as `module(*batch)`.
        *batch: Its arguments. Tensors, in any nest, are split along dimension 0. Other values go to every rank.
        nprocs: The number of ranks. If it doesn't divide the batch, the shares are unequal, which finds more faults.
        backend: As for `spawn`.
        rtol: The relative tolerance. The default follows the dtype.
        atol: The absolute tolerance. The default follows the dtype, and grows with the tensor's largest value.

    Raises:
        AssertionError: The ranks differ from one rank. The message says in what, where, and by how much.

    Example:
        >>> devshim.testing.assert_same_on_ranks(torch.nn.Linear(4, 2), torch.randn(8, 4), backend="cpu")
    """
    __tracebackhide__ = True
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}. Pass a torch.nn.Module, and then its inputs.")
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise ValueError(f"rtol is {rtol} and atol is {atol}. Pass numbers that are not negative, or None.")
    nprocs = check_int(nprocs, "nprocs", 2)
    num_samples = _count_samples(batch)
    if num_samples < nprocs:
        raise ValueError(f"The batch has {num_samples} samples for {nprocs} ranks. Pass at least one for each rank.")
    if current_context().was_launched:
        raise RuntimeError("assert_same_on_ranks starts its own ranks, so call it outside spawn() and any launcher.")

    case = _Case(module, batch, num_samples, rtol, atol)
    with torch.random.fork_rng(devices=[]), full_precision():
        failures = spawn(_compare_on_rank, (case,), nprocs=nprocs, backend=backend)
    if failure := next(filter(None, failures), None):
        raise AssertionError(f"{nprocs} ranks differ from one rank in {failure}")


class _Case(NamedTuple):
    module: nn.Module
    batch: tuple[Any, ...]
    num_samples: int
    rtol: float | None
    atol: float | None


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _count_samples(batch: tuple[Any, ...]) -> int:
    lengths = {path: len(leaf) for path, leaf in pytree.flatten(batch, "batch") if _has_rows(leaf)}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"The batch's tensors must have one length along dimension 0, but the lengths are {lengths}. "
            "Keep what is not a part of the batch in the module."
        )
    return next(iter(lengths.values()))


class _Run:
    """A forward pass of a copy of the module, on some rows of the batch."""

    def __init__(self, case: _Case, rows: slice) -> None:
        self.module = replicate(copy.deepcopy(case.module))
        self.module.zero_grad()
        share = pytree.map_leaves(lambda x: x.detach()[rows].clone() if _has_rows(x) else x, case.batch)
        generators_before = _generator_states()
        with torch.enable_grad():
            self.outputs = flatten_outputs(self.module(*to_device(share)), "the output")
        self.draws_random_numbers = generators_before != _generator_states()

    def backward(self, cotangents: dict[str, Tensor]) -> None:
        names = [name for name in cotangents if getattr(self.outputs.get(name), "requires_grad", False)]
        if names:
            torch.autograd.backward([self.outputs[name] for name in names], [cotangents[name] for name in names])

    def gradients_and_buffers(self) -> dict[str, Any]:
        gradients = {f"the gradient of {name}": parameter.grad for name, parameter in self.module.named_parameters()}
        return gradients | {f"the buffer {name}": buffer for name, buffer in self.module.named_buffers()}


def _generator_states() -> list[Any]:
    context = current_context()
    states = [torch.get_rng_state(), context.backend.get_rng_state(context.device)]
    return [state.tolist() if isinstance(state, Tensor) else state for state in states]


def _compare_on_rank(rank: int, case: _Case) -> str | None:
    """Return what differs, or None. Each rank computes the one-rank answer for itself."""
    context = current_context()
    share_size, extra = divmod(case.num_samples, context.world_size)
    start = rank * share_size + min(rank, extra)
    rows = slice(start, start + share_size + (rank < extra))
    with solo():
        whole = _Run(case, slice(None))
        differentiable = {name: x for name, x in whole.outputs.items() if isinstance(x, Tensor) and x.requires_grad}
        cotangents = dict(zip(differentiable, random_cotangents(list(differentiable.values()), lambda x: x)))
        whole.backward(cotangents)
    own = _Run(case, rows)
    hint = _RANDOM_HINT if whole.draws_random_numbers else _MIXING_HINT

    call = Call("assert_same_on_ranks()")
    shares = context.channel.all_gather(call, _Share(rows, _on_cpu(own.outputs)))
    judge = _Judge(case)
    own_cotangents = {}
    # All ranks judge by rank 0's answer, so that they all go on or all stop.
    for name, expected in context.channel.broadcast(call, _on_cpu(whole.outputs)).items():
        failure, factor = judge.compare_output(name, expected, shares, rank)
        if failure:
            return f"{name}. {failure}\n{hint}"
        if name in cotangents:
            own_cotangents[name] = cotangents[name][rows] if factor is None else cotangents[name] * factor
    own.backward(own_cotangents)
    reduce_gradients(own.module, "sum")
    actual = _on_cpu(own.gradients_and_buffers())
    for name, expected in _on_cpu(whole.gradients_and_buffers()).items():
        if failure := judge.compare(expected, actual.get(name), f"rank {rank}"):
            return f"{name}. {failure}\n{hint}"
    return None


def _on_cpu(values: dict[str, Any]) -> dict[str, Any]:
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    on_cpu = values | dict(zip(tensors, current_context().backend.download(list(tensors.values()))))
    return {name: torch.tensor(value) if type(value) is int else as_tensor(value) for name, value in on_cpu.items()}


class _Share(NamedTuple):
    rows: slice
    outputs: dict[str, Any]

    @property
    def num_samples(self) -> int:
        return int(self.rows.stop - self.rows.start)


class _Judge:
    def __init__(self, case: _Case) -> None:
        self._case = case

    def compare_output(
        self, name: str, expected: Any, shares: list[_Share], rank: int
    ) -> tuple[str | None, float | None]:
        """Return what differs, and this rank's part in the output: a factor, or None for its own rows."""
        values: list[Any] = [share.outputs.get(name) for share in shares]
        if isinstance(expected, torch.Size) and values == [(share.num_samples, *expected[1:]) for share in shares]:
            return None, None  # A distribution keeps its batch's shape.
        if _has_rows(expected) and all(
            _has_rows(value) and value.shape == (share.num_samples, *expected.shape[1:])
            for value, share in zip(values, shares)
        ):
            return self.compare(expected, torch.cat(values), "the joined ranks"), None

        failures = [self.compare(expected, value, f"rank {index}") for index, value in enumerate(values)]
        failure = next(filter(None, failures), None)
        if failure is None:
            return None, 1 / len(shares)
        if isinstance(expected, Tensor) and all(getattr(value, "shape", None) == expected.shape for value in values):
            mean_factors = [share.num_samples / self._case.num_samples for share in shares]
            sum_factors = [1.0] * len(shares)
            for factors in [mean_factors, sum_factors] if is_inexact(expected) else [sum_factors]:
                combined = torch.stack([widen(value) * factor for value, factor in zip(values, factors)]).sum(0)
                if self.compare(expected, combined.to(expected.dtype), "") is None:
                    return None, factors[rank]
            failure += " Neither the ranks' sum nor their mean, weighted by samples, gives it."
        return failure, None

    def compare(self, expected: Any, actual: Any, who: str) -> str | None:
        if not is_same_kind_of_tensor(expected, actual):
            return describe_other_kind(expected, actual, ("one rank", who))
        rtol, atol = self._tolerances(expected)
        expected, actual = widen(expected), widen(actual)
        is_wrong = find_wrong(expected, actual, rtol, atol)
        if not is_wrong.any():
            return None
        return f"{describe_gap(expected, actual, is_wrong, ('one rank', who))}, with rtol={rtol:g} and atol={atol:.3g}."

    def _tolerances(self, expected: Tensor) -> tuple[float, float]:
        default = default_tolerance(expected.dtype)
        # Sums are taken in another order, so a small element can be off by the rounding of the large ones.
        largest = expected.abs().nan_to_num(0, 0).max().item() if is_inexact(expected) and expected.numel() else 0
        rtol, atol = self._case.rtol, self._case.atol
        return default if rtol is None else rtol, default * max(1, largest) if atol is None else atol
