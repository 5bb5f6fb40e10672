"""Gives every run the reference's random numbers.

A draw of the reference's shape gets all its values. A draw that is smaller, since it has a value for each of this
rank's samples, gets this rank's share of them. Draws that only set the program up, such as a model's first weights,
stay each rank's own, so that a missing `replicate` still shows. Every draw is made on the CPU, whatever the backend.

Where the reference's values don't fit, the site is reported as doubtful, and a later run may give it a constant.
"""

import contextlib
import functools
import inspect
import os
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...._data import fetch
from ...._runtime import current_context
from ...._utils import compat, pytree
from ...._utils.arrays import get_numpy
from ...._utils.frames import is_devshim_file, is_user_file, user_line
from ...._utils.tensors import as_memoryview
from ..events import Draws
from .journal import Journal
from .tape import Place, Tape

TORCH_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "bernoulli"}
    | {"multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"}
    | {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"kaiming_uniform_"}
)
_NUMPY_DRAWS = frozenset(
    {"rand", "randn", "randint", "random", "random_sample", "uniform", "normal", "standard_normal"}
    | {"binomial", "beta", "choice", "permutation"}
)
PERMUTATIONS = ("randperm", "permutation")
_MAX_BYTES_RECORDED = 1 << 30
_WATCH_FOLDER = os.path.dirname(__file__)
_COLLATING_FILE = fetch.__file__
_READING_CODE = fetch.Fetcher.get_samples.__code__
_DATA_FOLDER = os.path.dirname(_COLLATING_FILE)


class _Recorded(NamedTuple):
    values: torch.Tensor | None  # None if they were too large to keep.
    bounds: tuple[int, ...]
    batch_sizes: set[int]
    generator_state: torch.Tensor


class DrawSteering:
    """`tape` is None in a natural run, whose draws are only recorded."""

    def __init__(self, journal: Journal, tape: Tape | None) -> None:
        self._journal = journal
        self._tape = tape
        self._bytes_recorded = 0
        self._this_step: dict[str, Draws] = {}  # By site.
        # Activation checkpointing draws again in the backward pass, from the generator's earlier state.
        self._places_by_state: dict[tuple[str, int], Place] = {}
        self.is_in_backward = False
        self._is_paused = False

    def install_in_numpy(self) -> None:
        if (numpy := get_numpy()) is not None:
            for name in _NUMPY_DRAWS:
                setattr(numpy.random, name, self._steered_numpy_function(name, getattr(numpy.random, name)))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def flush(self) -> None:
        for draws in self._this_step.values():
            self._journal.write(draws)
        self._this_step.clear()

    def draw(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Stand in for a call of one of `TORCH_DRAWS`."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if self._should_pass() or not all(map(_is_plain, tensors)) or compat.is_in_func_transform():
            return func(*args, **kwargs)
        state_before = torch.get_rng_state()
        generator = kwargs.get("generator")
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device()))
        if device.type == "meta" or (self._tape is None and device.type != "cpu"):
            return func(*args, **kwargs)
        target = tensors[0] if name.endswith("_") else kwargs.get("out")
        if device.type == "cpu" or (generator is not None and generator.device.type != "cpu"):
            own = func(*args, **kwargs)
        else:
            cpu_args, cpu_kwargs = pytree.map_leaves(_to_cpu, (args, kwargs))
            own = func(*cpu_args, **(cpu_kwargs | ({} if "device" not in kwargs and tensors else {"device": "cpu"})))

        own_values = own.detach().cpu()
        values = self._steer(name, own_values, _bounds(name, args, kwargs), state_before)
        if values is own_values and own.device.type == device.type:
            return own
        if target is not None:
            with torch.no_grad():
                return target.copy_(values)
        if own.grad_fn is not None:
            return (own + (values.to(own.device) - own).detach()).to(device)
        return values.to(device, copy=True).requires_grad_(own.requires_grad)

    def _steered_numpy_function(self, name: str, func: Callable[..., Any]) -> Callable[..., Any]:
        numpy = get_numpy()

        @functools.wraps(func)
        def steered(*args: Any, **kwargs: Any) -> Any:
            own = func(*args, **kwargs)
            array = numpy.asarray(own) if isinstance(own, numpy.ndarray | numpy.generic | int | float) else None
            chooses_from_data = name in ("choice", "permutation") and not (args and isinstance(args[0], int))
            if array is None or array.dtype.kind not in "if" or chooses_from_data or self._should_pass():
                return own
            with compat.disable_torch_function():
                own_values = torch.tensor(array, device="cpu")
                bounds = _bounds(name, args, kwargs)
                values = self._steer(name, own_values, bounds, torch.get_rng_state()).numpy().copy()
            return values if isinstance(own, numpy.ndarray) else type(own)(values.item())

        steered.__module__, steered.__qualname__ = "numpy.random", name  # Pickle must find it by name.
        return steered

    def _should_pass(self) -> bool:
        """What devshim itself draws, or has a sampler draw, is the same in every run already."""
        if self._is_paused or not self._journal.is_recording:
            return True
        codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if _READING_CODE in codes:
            return True
        filenames = [code.co_filename for code in codes]
        callers = [
            name for name in filenames if is_user_file(name) or (is_devshim_file(name) and _WATCH_FOLDER not in name)
        ]
        if not callers or is_devshim_file(callers[0]):
            return True
        # Of the user's code that a loader calls, only `collate_fn` depends on the size of the share.
        return next((name for name in callers if name.startswith(_DATA_FOLDER)), _COLLATING_FILE) != _COLLATING_FILE

    def _steer(self, name: str, own: torch.Tensor, bounds: tuple[int, ...], state_before: torch.Tensor) -> torch.Tensor:
        """Return the values that the program gets in place of `own`."""
        site = f"{name}() at {user_line()}"
        tape = self._tape
        if tape is None:
            self._count(site, own, bounds)
            return own
        if site in self._journal.plan.constant_draws:
            torch.set_rng_state(state_before)  # The runs may make different numbers of such draws.
            if name in PERMUTATIONS:
                return own.sort().values
            return torch.full_like(own, self._journal.plan.constant_draws[site])
        state_key = (site, _digest(state_before))
        if self.is_in_backward and state_key in self._places_by_state:
            place = self._places_by_state[state_key]
            return own if tape.is_recording else self._play(tape, site, place, own, bounds)[0]

        place = self._places_by_state[state_key] = tape.next_place(site)
        if tape.is_recording:
            tape.record(site, place, self._make_record(name, own, bounds))
            self._count(site, own, bounds)
            return own
        values, is_doubtful = self._play(tape, site, place, own, bounds)
        was_sliced = values is not own and tape.play(place).values.shape != own.shape
        self._count(site, own, bounds, was_sliced, is_doubtful)
        return values

    def _make_record(self, name: str, own: torch.Tensor, bounds: tuple[int, ...]) -> _Recorded:
        is_first_weights = name.endswith("_") and not self._journal.has_begun_training and not torch.is_grad_enabled()
        values = None
        if not is_first_weights and self._bytes_recorded + own.nbytes <= _MAX_BYTES_RECORDED:
            self._bytes_recorded += own.nbytes
            values = own.clone()
        return _Recorded(values, bounds, self._journal.batch_sizes, torch.get_rng_state())

    def _play(
        self, tape: Tape, site: str, place: Place, own: torch.Tensor, bounds: tuple[int, ...]
    ) -> tuple[torch.Tensor, bool]:
        """Return the reference's values if they fit and else `own`, and whether that choice is doubtful."""
        recorded: _Recorded | None = tape.play(place)
        if recorded is None:
            return own, site in tape.sites_in_loop
        if self._journal.context.rank == 0:
            torch.set_rng_state(recorded.generator_state)  # A later loader takes its seed from here.
        if recorded.values is None:
            return own, False
        is_in_loop = site in tape.sites_in_loop
        if recorded.bounds != bounds or recorded.values.ndim != own.ndim or recorded.values.dtype != own.dtype:
            return own, is_in_loop
        if recorded.values.shape == own.shape:
            return (recorded.values if is_in_loop else own), False
        share, is_doubtful = _take_share(recorded.values, recorded.batch_sizes, own)
        return share, is_doubtful and is_in_loop

    def _count(
        self, site: str, own: torch.Tensor, bounds: tuple[int, ...], was_sliced: bool = False, is_doubtful: bool = False
    ) -> None:
        so_far = self._this_step.get(site) or Draws(self._journal.step, site, 0, 0, False, False, _typical(own), bounds)
        self._this_step[site] = so_far._replace(
            num_draws=so_far.num_draws + 1,
            digest=hash((so_far.digest, _digest(own))),
            was_sliced=so_far.was_sliced or was_sliced,
            is_doubtful=so_far.is_doubtful or is_doubtful,
        )


def _take_share(whole: torch.Tensor, batch_sizes: set[int], own: torch.Tensor) -> tuple[torch.Tensor, bool]:
    context = current_context()
    dim, *padded_dims = (dim for dim in range(own.ndim) if own.shape[dim] != whole.shape[dim])
    share = whole.tensor_split(context.world_size, dim)[context.rank]
    if share.shape[dim] != own.shape[dim] or any(own.shape[other] > whole.shape[other] for other in padded_dims):
        return own, True
    # If the dimension isn't the batch's own, as with two views of each sample, the share may be of other samples.
    is_doubtful = bool(padded_dims or whole.shape[dim] not in batch_sizes)
    return share[tuple(map(slice, own.shape))], is_doubtful


def _bounds(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Return the range of random indices. Those of another range could be out of bounds."""
    if name == "multinomial":
        return ((args[0] if args else kwargs["input"]).shape[-1],)
    if name in ("randint", "randint_like", "random_", "choice", *PERMUTATIONS):
        limits = [*args[: 1 if name == "choice" else 2], *(kwargs.get(key) for key in ("low", "high", "n"))]
        return tuple(limit for limit in limits if isinstance(limit, int))
    return ()


def _typical(values: torch.Tensor) -> float:
    """Return a value from the upper half, since noise of zero would turn parts of a model off."""
    first_values = values.flatten()[:1000]
    if not len(first_values) or first_values.is_complex():
        return 0
    return float(first_values.double().quantile(0.7, interpolation="lower"))


def _digest(tensor: torch.Tensor) -> int:
    return zlib.crc32(as_memoryview(tensor.flatten()[:10_000].clone().untyped_storage()))


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _to_cpu(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu() if torch.is_grad_enabled() and value.grad_fn is not None else value.detach().cpu()
