"""The CPU's three global random generators: Python's, NumPy's and torch's."""

import hashlib
import random
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import compat
from .arrays import get_numpy


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone. Saved runs rely on this function, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def get_numpy_random() -> Any:
    """Return the module `numpy.random`, or None where NumPy isn't installed."""
    return getattr(get_numpy(), "random", None)


def seed_cpu_generators(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy_random := get_numpy_random():
        numpy_random.seed(seed % 2**32)


class _States(NamedTuple):
    python: Any
    torch: list[torch.Tensor]


class ForkedRNG:
    """A separate stream of random numbers, for code that draws from the global generators, such as a sampler.

    Inside `with`, the generators continue this stream. Afterwards they are as they were, so the training loop's draws
    and this code's never affect each other. Unlike `torch.random.fork_rng`, it can be entered again and again.

    Args:
        seed: Where the stream starts.
        other_generators: More torch generators to fork, such as a DataLoader's own.
    """

    # Replica threads share the global generators. A draw made without this lock could come from another's stream.
    lock = threading.RLock()

    def __init__(self, seed: int = 0, other_generators: Sequence[torch.Generator] = ()) -> None:
        self._next_seed: int | None = seed  # If set, the next block starts from this seed.
        self._is_continuous = True
        self._other_generators = other_generators
        self._torch_generators = [torch.default_generator, *other_generators]
        self._python = getattr(*compat.global_generator_locations()[0])
        self._python_fields = compat.memory_of(self._python)
        self._python_fingerprint: object = None
        numpy_random = get_numpy_random()
        self._numpy = _SpareNumpyGenerator(numpy_random) if numpy_random else None

    def reseeded(self, seed: int | None) -> "ForkedRNG":
        """Start the next block from `seed`, or let it seed itself. From now on no state is kept between blocks."""
        self._next_seed = seed
        self._is_continuous = False
        return self

    def __enter__(self) -> None:
        self.lock.acquire()
        self._outer_states = self._get_states()
        if self._numpy:
            self._numpy.swap_with_global()
        if self._next_seed is None:
            if self._is_continuous:
                self._set_states(self._inner_states)
            return
        seed_cpu_generators(self._next_seed)
        for offset, generator in enumerate(self._other_generators, 1):
            generator.manual_seed(self._next_seed + offset)
        self._next_seed = None

    def __exit__(self, *_: object) -> None:
        if self._is_continuous:
            self._inner_states: _States = self._get_states()
        self._set_states(self._outer_states)
        if self._numpy:
            self._numpy.swap_with_global()
        self.lock.release()

    def _get_states(self) -> _States:
        # Python's state is slow to read, and most loops never change it.
        fingerprint = self._python_fields.raw, self._python.gauss_next
        if fingerprint != self._python_fingerprint:
            self._python_fingerprint, self._python_state = fingerprint, random.getstate()
        return _States(self._python_state, [generator.get_state() for generator in self._torch_generators])

    def _set_states(self, states: _States) -> None:
        random.setstate(states.python)
        for generator, state in zip(self._torch_generators, states.torch):
            generator.set_state(state)


class _SpareNumpyGenerator:
    """Changes places with NumPy's global generator, which is a hundred times faster than copying its state."""

    def __init__(self, numpy_random: Any) -> None:
        self._numpy_random = numpy_random
        self._bit_generator = numpy_random.MT19937(0)
        # NumPy draws normal numbers in pairs and keeps the second one, outside the bit generator.
        self._cached_gaussian: float | None = None
        self._small_bit_generator = numpy_random.SFC64(0)

    def swap_with_global(self) -> None:
        numpy_random = self._numpy_random
        old_bit_generator = numpy_random.get_bit_generator()
        old_gaussian = compat.numpy_cached_gaussian(numpy_random, self._small_bit_generator)
        numpy_random.set_bit_generator(self._bit_generator)
        if self._cached_gaussian is not None:
            state = numpy_random.get_state(legacy=False)
            numpy_random.set_state(state | {"has_gauss": 1, "gauss": self._cached_gaussian})
        self._bit_generator = old_bit_generator
        self._cached_gaussian = old_gaussian
