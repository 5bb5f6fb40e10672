"""`seed`, and the generators' saved state."""

import dataclasses
import pickle
import random
from typing import Any

import torch

from .._runtime import Call, RankContext, current_context
from .._utils.arguments import check_int
from .._utils.pickling import dumps
from .._utils.rng import derive_seed, get_numpy_random
from .._utils.versions import check_state_header

STATE_VERSION = 1


@dataclasses.dataclass
class _LastSeed:
    of_torch: int | None = None


def seed(n: int) -> "Generators":
    """Seed Python, NumPy and torch on this rank.

    Python and NumPy get the same seed on all ranks, so choices such as a data split agree. torch, the device
    included, gets `n` on rank 0 and a different seed on each other rank, so dropout masks differ.

    Args:
        n: The seed, from 0 to 2**64 - 1. Pass the same value on every rank.

    Returns:
        A `Generators`. Save it to resume with the same random numbers.

    Example:
        >>> state = {"model": torch.nn.Linear(4, 1), "rng": devshim.seed(0)}
    """
    seed_rank(current_context(), check_int(n, "The seed", 0, 2**64 - 1))
    return Generators()


def seed_rank(context: RankContext, shared_seed: int) -> None:
    random.seed(shared_seed)
    if numpy_random := get_numpy_random():
        # NumPy takes a larger seed only as several 32-bit words.
        numpy_random.seed(shared_seed if shared_seed < 2**32 else divmod(shared_seed, 2**32))
    torch_seed = shared_seed if context.rank == 0 else derive_seed(shared_seed, context.rank)
    torch.default_generator.manual_seed(torch_seed)
    context.backend.seed(torch_seed)
    context.state(_LastSeed).of_torch = torch_seed


def own_torch_seed(context: RankContext) -> int | None:
    """Return the seed that the program has given torch on this rank, unless it did so through devshim."""
    return None if torch.initial_seed() == context.state(_LastSeed).of_torch else torch.initial_seed()


class Generators:
    """Every rank's random generators, for `save` and `load`. `seed()` returns it."""

    __module__ = "devshim"

    def state_dict(self) -> dict[str, Any]:
        """Collect the state of Python's, NumPy's, torch's and the device's generator. All ranks must call this.

        Returns:
            A dict with every rank's states.
        """
        context = current_context()
        local_state = {
            "python": random.getstate(),
            "numpy": _get_numpy_state(),
            "torch": torch.get_rng_state(),
            "device": {context.backend.name: context.backend.get_rng_state(context.device)},
        }
        pickled_states = context.channel.all_gather(Call("the generators' state_dict()"), dumps(local_state))
        return {"kind": "generators", "version": STATE_VERSION, "ranks": list(map(pickle.loads, pickled_states))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore this rank's generators. A rank or a device that the state lacks gets a seed derived from it.

        Args:
            state: What `state_dict()` returned, on any backend and world size.
        """
        check_state_header(state, "generators", STATE_VERSION)
        context = current_context()
        backend = context.backend
        is_new_rank = context.rank >= len(state["ranks"])
        saved = state["ranks"][0 if is_new_rank else context.rank]
        random.setstate(saved["python"])
        if saved["numpy"] is not None and (numpy_random := get_numpy_random()):
            numpy_random.set_state(saved["numpy"])
        derived_seed = derive_seed(saved["torch"].tolist(), context.rank)
        torch.default_generator.manual_seed(derived_seed)
        if is_new_rank or backend.name not in saved["device"]:
            backend.seed(derived_seed)
        else:
            backend.set_rng_state(context.outside_solo.rank_info, saved["device"][backend.name])
        if not is_new_rank:  # This comes last, because seeding an accelerator seeds the CPU too.
            torch.set_rng_state(saved["torch"])


def _get_numpy_state() -> Any:
    """Return NumPy's state with lists in place of arrays, which a checkpoint can't hold."""
    numpy_random = get_numpy_random()
    if numpy_random is None:
        return None
    state = numpy_random.get_state(legacy=False)
    for key, value in state["state"].items():
        if hasattr(value, "tolist"):
            state["state"][key] = value.tolist()
    return state
