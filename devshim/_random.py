"""Seeds that agree for decisions and differ for noise, and the generators' saved state."""

import hashlib
import pickle
import random
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ._agreement import Call
from ._errors import CheckpointError, whole_number
from ._pickling import dumps
from ._world import Session, current

STATE_VERSION = 1


def derive(*parts: object) -> int:
    """A seed that depends on `parts` alone. Saved runs rely on it, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def check_version(state: Any, known: int, owner: str) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int) or state.get("kind") != owner:
        raise CheckpointError(f"This is not the state of devshim's {owner}. Check that the key is the one saved.")
    if version > known:
        raise CheckpointError(
            f"The state of the {owner} has version {version}, but this devshim reads up to version {known}. "
            "Upgrade devshim."
        )


def _numpy_random() -> Any:
    """NumPy's generator, if there is one: torch imports NumPy wherever it is installed."""
    return getattr(sys.modules.get("numpy"), "random", None)


def seed(n: int) -> "Generators":
    """Seeds Python and NumPy with `n` on every rank, and torch with a stream of each rank's own (`n` on rank 0).

    Returns an object to put in a checkpoint.
    """
    n = whole_number(n, "The seed", 0, 2**64 - 1)
    session = current()
    random.seed(n)
    if numpy_random := _numpy_random():
        numpy_random.seed(n if n < 2**32 else divmod(n, 2**32))
    own = derive(n, session.rank) if session.rank else n
    torch.default_generator.manual_seed(own)
    session.backend.seed(own)
    session.notes["seeding"] = _Seeding(n, own)
    return Generators()


class _Seeding:
    """One call of `seed`."""

    def __init__(self, shared: int, own: int) -> None:
        self.shared, self.own = shared, own
        self.is_drawn = False  # by `spawn`, so the user's next run may have another


def seed_rank(drawn: int) -> None:
    seed(drawn)
    current().notes["seeding"].is_drawn = True


def main_seed(session: Session) -> int:
    """Rank 0's torch seed, as far as this rank can tell without asking."""
    seeding, initial = session.notes.get("seeding"), torch.initial_seed()
    if seeding is None:
        return initial
    # Among replica threads, the shared generator has the seed of whichever came last.
    siblings = (derive(seeding.shared, rank) for rank in range(1, (session.parent or session).size))
    return int(seeding.shared) if initial == seeding.own or initial in siblings else initial


class Generators:
    """Every rank's random generators, for `save` and `load`."""

    __module__ = "devshim"

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this together."""
        session = current()
        own = {
            "python": random.getstate(),
            "numpy": _numpy_state(),
            "torch": torch.get_rng_state(),
            "device": {session.backend.name: session.backend.random_state(session.device)},
        }
        ranks = session.link.share(Call("the generators' state_dict()"), dumps(own))
        return {"kind": "generators", "version": STATE_VERSION, "ranks": [pickle.loads(rank) for rank in ranks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ranks and devices that the state does not have get new streams, which depend on the state alone."""
        check_version(state, STATE_VERSION, "generators")
        session = current()
        is_new_rank = session.rank >= len(state["ranks"])
        own = state["ranks"][0 if is_new_rank else session.rank]
        random.setstate(own["python"])
        if own["numpy"] is not None and (numpy_random := _numpy_random()):
            numpy_random.set_state(own["numpy"])
        fresh = derive(own["torch"].tolist(), session.rank)
        torch.default_generator.manual_seed(fresh)
        if is_new_rank or session.backend.name not in own["device"]:
            session.backend.seed(fresh)
        else:
            session.backend.set_random_state((session.parent or session).seat, own["device"][session.backend.name])
        if not is_new_rank:
            torch.set_rng_state(own["torch"])


def _numpy_state() -> Any:
    numpy_random = _numpy_random()
    if numpy_random is None:
        return None
    state = numpy_random.get_state(legacy=False)
    state["state"] = {
        key: value.tolist() if hasattr(value, "tolist") else value for key, value in state["state"].items()
    }
    return state


def seed_host(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's CPU generator."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy_random := _numpy_random():
        numpy_random.seed(seed % 2**32)


class _NumpyStream:
    """Changes places with NumPy's global generator, which is a hundred times faster than copying its state."""

    def __init__(self, numpy_random: Any) -> None:
        self._module, self._tiny = numpy_random, numpy_random.SFC64(0)
        self._bits, self._spare = numpy_random.MT19937(0), {"has_gauss": 0}

    def swap(self) -> None:
        module, bits = self._module, self._module.get_bit_generator()
        # Normal numbers are drawn in pairs, and a new generator drops the spare. Only get_state() shows it, and
        # that is quick with a tiny generator in place.
        module.mtrand._rand._bit_generator = self._tiny
        state = module.get_state(legacy=False)
        module.set_bit_generator(self._bits)
        if self._spare["has_gauss"]:
            module.set_state(module.get_state(legacy=False) | self._spare)
        self._bits, self._spare = bits, {"has_gauss": state["has_gauss"], "gauss": state["gauss"]}


class Borrowed:
    """A stream of its own for code that draws from the host's global generators, or from `others`.

    Inside `with`, they carry on this stream. Afterwards they are as they were, so the loop's draws
    and this code's never affect each other.
    """

    _lock = threading.RLock()  # replica threads share the generators

    def __init__(self, seed: int = 0, others: Sequence[torch.Generator] = ()) -> None:
        self._seed: int | None = seed
        self._keeps_going = True
        self._generators = [torch.default_generator, *others]
        numpy_random = _numpy_random()
        self._numpy = numpy_random and _NumpyStream(numpy_random)

    def reseeded(self, seed: int) -> "Borrowed":
        """Starts the stream again, for one block."""
        self._seed, self._keeps_going = seed, False
        return self

    def __enter__(self) -> None:
        self._lock.acquire()
        self._outer = self._states()
        if self._numpy:
            self._numpy.swap()
        if self._seed is None:
            self._restore(self._own)
            return
        seed_host(self._seed)
        for offset, generator in enumerate(self._generators[1:], 1):
            generator.manual_seed(self._seed + offset)
        self._seed = None

    def __exit__(self, *_: object) -> None:
        if self._keeps_going:
            self._own: list[Any] = self._states()
        self._restore(self._outer)
        if self._numpy:
            self._numpy.swap()
        self._lock.release()

    def _states(self) -> list[Any]:
        return [random.getstate(), *(generator.get_state() for generator in self._generators)]

    def _restore(self, states: list[Any]) -> None:
        random.setstate(states[0])
        for generator, state in zip(self._generators, states[1:]):
            generator.set_state(state)
