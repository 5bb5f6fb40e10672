"""Gives every run that is compared with the reference the reference's random numbers.

A draw of the reference's shape gets all its values. A draw that is smaller, since it has a value for each of this
rank's samples, gets this rank's share of them. Draws that only set the program up, such as a model's first weights,
stay each rank's own, so that a missing `replicate` still shows. Every draw is made on the CPU, whatever the backend.

Where the reference's values don't fit, the site is reported as doubtful, and a later run may give it a constant.
"""

import collections
import contextlib
import functools
import inspect
import os
import pickle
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
from ...._utils.tensors import as_pickle_buffer
from ..events import Draws
from ..plan import Role
from .journal import Journal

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
_INDEX_DRAWS = ("randint", "randint_like", "random_", "choice", "randperm", "permutation")
_MAX_BYTES_RECORDED = 1 << 30
_WATCH_FOLDER = os.path.dirname(__file__)
_COLLATING_FILE = fetch.__file__
_READING_CODE = fetch.Fetcher.get_samples.__code__
_DATA_FOLDER = os.path.dirname(_COLLATING_FILE)

# Two keys for one draw. The first holds even if rank 0 alone draws more at that site, called from elsewhere.
_Keys = tuple[tuple[Any, ...], ...]


class _Recorded(NamedTuple):
    values: torch.Tensor | None  # None if they set the program up, or were too large to keep.
    limit: int | None  # For random indices, the end of their range.
    batch_sizes: set[int]
    generator_state: torch.Tensor


class _Tape(NamedTuple):
    """What the reference leaves for the other runs."""

    draws: dict[tuple[Any, ...], _Recorded]
    sites: dict[str, Draws]
    num_updates: int


class DrawSteering:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._sites: dict[str, Draws] = {}
        self._is_reference = journal.plan.role is Role.REFERENCE
        self._tape = _Tape({}, self._sites, 0)
        if not (self._is_reference or journal.is_natural):
            self._tape = pickle.loads((journal.plan.reference_folder / "draws").read_bytes())
        self._bytes_recorded = 0
        self._counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
        # Activation checkpointing draws again in the backward pass, from the generator's earlier state.
        self._keys_by_state: dict[tuple[str, int], _Keys] = {}
        self._is_paused = False

    def install(self) -> None:
        if not self._journal.is_natural and (numpy := get_numpy()) is not None:
            for name in _NUMPY_DRAWS:
                setattr(numpy.random, name, self._steered_numpy_function(name, getattr(numpy.random, name)))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def close(self) -> None:
        journal = self._journal
        for site, draws in self._sites.items():
            expected = self._tape.sites.get(site, draws)
            is_whole_run = journal.context.rank == 0 and journal.num_updates == self._tape.num_updates
            if is_whole_run and expected.is_in_loop and draws.count < expected.count:  # It loops over its samples.
                draws.is_per_sample = draws.is_doubtful = True
            journal.write(draws)
        if self._is_reference:
            with compat.disable_torch_function():
                tape = self._tape._replace(num_updates=journal.num_updates)
                (journal.plan.folder / "draws").write_bytes(pickle.dumps(tape))

    def note_unsteered_noise(
        self, site: str, state: Callable[[], int] = lambda: _digest(torch.get_rng_state())
    ) -> None:
        """Record a site that draws for each sample, so that it shows if all ranks draw the same there."""
        if site not in self._sites and current_context().world_size > 1:
            self._sites[site] = Draws(site, state(), is_per_sample=True)

    def draw(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Stand in for a call of one of `TORCH_DRAWS`."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device()))
        is_plain = all(map(_is_plain, tensors)) and device.type != "meta" and not compat.is_in_func_transform()
        if not is_plain or self._should_pass():
            return func(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        state_before = generator.get_state()
        if device.type == "cpu" or generator.device.type != "cpu":
            own = func(*args, **kwargs)
        else:
            cpu_args, cpu_kwargs = pytree.map_leaves(_to_cpu, (args, kwargs))
            own = func(*cpu_args, **(cpu_kwargs | ({} if "device" not in kwargs and tensors else {"device": "cpu"})))

        own_values = own.detach().cpu()
        values = self._steer(name, own_values, _limit(name, args, kwargs), _digest(state_before))
        if values is own_values and own.device.type == device.type:
            return own
        if (target := tensors[0] if name.endswith("_") else kwargs.get("out")) is not None:
            with torch.no_grad():
                return target.copy_(values)
        if own.grad_fn is not None:
            return (own + (values.to(own.device) - own).detach()).to(device)
        return values.to(device, copy=True).requires_grad_(own.requires_grad)

    def _steered_numpy_function(self, name: str, func: Callable[..., Any]) -> Callable[..., Any]:
        numpy = get_numpy()

        @functools.wraps(func)
        def steered(*args: Any, **kwargs: Any) -> Any:
            chooses_from_data = name in ("choice", "permutation") and not (args and isinstance(args[0], int))
            if chooses_from_data or self._should_pass():
                return func(*args, **kwargs)
            state_before = zlib.crc32(pickle.dumps(numpy.random.get_state(legacy=False)))
            own = func(*args, **kwargs)
            if numpy.asarray(own).dtype.kind not in "if":
                return own
            with compat.disable_torch_function():
                own_values = torch.tensor(numpy.asarray(own), device="cpu")
                values = self._steer(f"numpy.random.{name}", own_values, _limit(name, args, kwargs), state_before)
                return values.numpy().copy() if isinstance(own, numpy.ndarray) else type(own)(values.item())

        steered.__module__, steered.__qualname__ = "numpy.random", name  # Pickle must find it by name.
        return steered

    def _should_pass(self) -> bool:
        """What devshim itself draws, or has a sampler or a dataset draw, is the same in every run already."""
        if self._is_paused or not self._journal.is_recording:
            return True
        codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        filenames = [code.co_filename for code in codes if _WATCH_FOLDER not in code.co_filename]
        callers = [name for name in filenames if is_user_file(name) or is_devshim_file(name)]
        if _READING_CODE in codes or not callers or is_devshim_file(callers[0]):
            return True
        # Of the user's code that a loader calls, only `collate_fn` depends on the size of the share.
        return next((name for name in callers if name.startswith(_DATA_FOLDER)), _COLLATING_FILE) != _COLLATING_FILE

    def _steer(self, name: str, own: torch.Tensor, limit: int | None, state_before: int) -> torch.Tensor:
        """Return the values that the program gets in place of `own`."""
        site = f"{name}() at {user_line()}"
        draws = self._sites.get(site) or self._sites.setdefault(site, Draws(site, state_before, _typical(own)))
        is_repeated = self._journal.is_in_backward and (site, state_before) in self._keys_by_state
        if not is_repeated:
            draws.count += 1
            self._keys_by_state[site, state_before] = self._next_keys(site)
        keys = self._keys_by_state[site, state_before]
        values = own
        if not self._is_reference:
            values = self._play(draws, keys, own, limit)
        elif not is_repeated:
            draws.is_in_loop |= self._journal.has_begun_training
            self._tape.draws.update(dict.fromkeys(keys, self._record(name, own, limit)))
        constant = self._journal.plan.constant_draws.get(site)
        return values if constant is None else torch.full_like(own, constant)

    def _next_keys(self, site: str) -> _Keys:
        places = [(site, self._journal.num_updates, _user_stack()), (site, self._journal.num_updates)]
        self._counts.update(places)
        return tuple((*place, self._counts[place]) for place in places)

    def _record(self, name: str, own: torch.Tensor, limit: int | None) -> _Recorded:
        is_first_weights = name.endswith("_") and not self._journal.has_begun_training and not torch.is_grad_enabled()
        values = None
        if not is_first_weights and self._bytes_recorded + own.nbytes <= _MAX_BYTES_RECORDED:
            self._bytes_recorded += own.nbytes
            values = own.clone()
        return _Recorded(values, limit, self._journal.batch_sizes, torch.get_rng_state())

    def _play(self, draws: Draws, keys: _Keys, own: torch.Tensor, limit: int | None) -> torch.Tensor:
        """Return the reference's values if they fit, and else `own`."""
        draws.is_in_loop = draws.site in self._tape.sites and self._tape.sites[draws.site].is_in_loop
        recorded = self._tape.draws.get(keys[0], self._tape.draws.get(keys[1]))
        if recorded is None:
            draws.is_doubtful |= draws.is_in_loop
            return own
        if self._journal.context.rank == 0:
            torch.set_rng_state(recorded.generator_state)  # A later loader takes its order from here.
        whole = recorded.values
        if whole is None:
            return own
        if limit is not None and recorded.limit is not None and limit != recorded.limit:
            draws.ranges = draws.ranges or ((limit, recorded.limit) if draws.is_in_loop else None)
            return own
        if whole.shape == own.shape and whole.dtype == own.dtype:
            return whole if draws.is_in_loop else own
        draws.is_per_sample |= own.numel() < whole.numel()
        share, is_doubtful = _take_share(whole, recorded.batch_sizes, own)
        draws.is_doubtful |= is_doubtful and draws.is_in_loop
        return share


def _take_share(whole: torch.Tensor, batch_sizes: set[int], own: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """Return this rank's part, or `own` if none fits, and whether that may be the part of other samples."""
    if (whole.ndim, whole.dtype) != (own.ndim, own.dtype):
        return own, True
    context = current_context()
    dim, *padded_dims = (dim for dim in range(own.ndim) if own.shape[dim] != whole.shape[dim])
    share = whole.tensor_split(context.world_size, dim)[context.rank]
    if share.shape[dim] != own.shape[dim] or any(own.shape[other] > whole.shape[other] for other in padded_dims):
        return own, True
    # The dimension may not be the batch's own, as with two views of each sample.
    return share[tuple(map(slice, own.shape))], bool(padded_dims or whole.shape[dim] not in batch_sizes)


def _limit(name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    """Return the end of the range of random indices. Those of another range could be out of bounds."""
    if name == "multinomial":
        return int((args[0] if args else kwargs["input"]).shape[-1])
    limits = [*args[: 1 if name == "choice" else 2], *(kwargs.get(key) for key in ("high", "n"))]
    return max((each for each in limits if isinstance(each, int)), default=None) if name in _INDEX_DRAWS else None


def _user_stack() -> tuple[tuple[str, int], ...]:
    """Return the user's frames. Those around a `spawn` are left out, since only rank 0 has them."""
    frames = []
    for frame, line_number in traceback.walk_stack(inspect.currentframe()):
        filename = frame.f_code.co_filename
        if filename == os.path.join(_WATCH_FOLDER, "program.py"):
            break
        if is_user_file(filename):
            frames.append((filename, line_number))
    return tuple(frames)


def _typical(values: torch.Tensor) -> float:
    """Return a value from the upper half, since noise of zero would turn parts of a model off."""
    first_values = values.flatten()[:1000]
    if not len(first_values) or first_values.is_complex():
        return 0
    return float(first_values.double().quantile(0.7, interpolation="lower"))


def _digest(generator_state: torch.Tensor) -> int:
    return zlib.crc32(as_pickle_buffer(generator_state.untyped_storage()))


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _to_cpu(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu() if torch.is_grad_enabled() and value.grad_fn is not None else value.detach().cpu()
