"""The random generators from which a sampler draws, and the record that lets a resumed run draw the same again."""

import contextlib
import ctypes
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._utils import compat
from .._utils.rng import ForkedRNG, get_numpy_random

# Generators' states as plain values, by their names in a `GeneratorSet`.
States = dict[str, Any]
GLOBAL_NAMES = ("python", "torch", "numpy")
# A sampler that draws for each batch, between the loop's own draws, would otherwise fill the checkpoint.
_MAX_RECENT_CALLS = 32


def is_generator(value: object) -> bool:
    numpy_random = get_numpy_random()
    numpy_kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    has_state = not isinstance(value, random.SystemRandom)
    return has_state and isinstance(value, (torch.Generator, random.Random, *numpy_kinds))


class GeneratorSet:
    """The global generators of Python, torch and NumPy, and some others, such as a DataLoader's `generator`."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        get_numpy_random()  # NumPy makes its global generator when this is first imported.
        found = (getattr(module, name) for module, name in compat.global_generator_locations())
        self._generators: dict[str, Any] = dict(zip(GLOBAL_NAMES, found))
        for number, generator in enumerate(others):
            if not any(generator is known for known in self._generators.values()):
                self._generators[f"{getattr(generator, 'device', type(generator).__name__)} {number}"] = generator
        self._fingerprinters = [(name, _make_fingerprinter(each)) for name, each in self._generators.items()]
        self.other_names = [name for name in self._generators if name not in GLOBAL_NAMES]
        # Reading a state takes up to 100 µs, so each is kept with the fingerprint that it had.
        self._known: dict[str, tuple[object, Any]] = {}

    def fingerprints(self) -> dict[str, object]:
        """Return a value for each generator that any draw changes. It has no meaning in another process."""
        return {name: fingerprint() for name, fingerprint in self._fingerprinters}

    def get_states(self, fingerprints: dict[str, object] | None = None) -> States:
        """Pass the present `fingerprints` if you have them."""
        with ForkedRNG.lock:
            for name, fingerprint in (fingerprints or self.fingerprints()).items():
                if name not in self._known or self._known[name][0] != fingerprint:
                    self._known[name] = fingerprint, _get_state(self._generators[name])
        return {name: state for name, (_, state) in self._known.items()}

    def set_states(self, states: States) -> None:
        with ForkedRNG.lock:
            for name in states.keys() & self._generators.keys():
                _set_state(self._generators[name], states[name])

    @contextlib.contextmanager
    def forked(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Undo the block's draws from these generators, or from all."""
        with ForkedRNG.lock:
            states = self.get_states()
            try:
                yield
            finally:
                self.set_states(select(states, states if names is None else names))


def select(states: States, names: Iterable[str]) -> States:
    return {name: states[name] for name in names if name in states}


class DrawRecord:
    """What the generators held when a sampler drew from them, by the number of the call that drew.

    Call 0 is `iter(sampler)`, and each `next` is one more. A state is noted only if something else has drawn since the
    sampler last did, so most samplers need one or two.
    """

    def __init__(self, states_by_call: dict[int, States] | None = None, num_calls: int = 0) -> None:
        self.states_by_call = dict(states_by_call or {})
        self.num_calls = num_calls  # Those made so far. With workers, the sampler is ahead of the loop.
        self._left_at: dict[str, object] = {}

    @contextlib.contextmanager
    def watch(self, generators: GeneratorSet, call: int, drawn: set[str], calls_ahead: int = 0) -> Iterator[None]:
        """Note the block's draws as those of this call, and add the generators' names to `drawn`."""
        with ForkedRNG.lock:
            before = generators.fingerprints()
            states = generators.get_states(before)
            yield
            after = {name: now for name, now in generators.fingerprints().items() if now != before[name]}
        if moved := [name for name in after if self._left_at.get(name) != before[name]]:
            self.states_by_call[call] = select(states, moved)
        if len(self.states_by_call) > _MAX_RECENT_CALLS + calls_ahead:
            del self.states_by_call[min(number for number in self.states_by_call if number > 1)]
        self._left_at |= after
        drawn.update(after)


def state_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _make_fingerprinter(generator: Any) -> Callable[[], object]:
    """A dataset is watched on every batch, so this does beforehand all that it can."""
    if isinstance(generator, torch.Generator):
        return functools.partial(state_bytes, generator)
    fields = compat.memory_of(generator)
    if isinstance(generator, random.Random):
        return lambda: (fields.raw, generator.gauss_next)  # type: ignore[attr-defined]
    bits_of = functools.lru_cache(maxsize=2)(compat.memory_of)  # The cache keeps each bit generator alive.
    return lambda: (fields.raw, bits_of(compat.bit_generator_of(generator)).raw)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return state_bytes(generator).hex()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return _without_arrays(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, spare_normal = state
        generator.setstate((version, tuple(words), spare_normal))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
