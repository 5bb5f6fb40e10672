"""The header of the state that devshim's own objects put in a checkpoint."""

from typing import Any

from .errors import CheckpointError


def check_state_header(state: Any, kind: str, newest_version: int) -> None:
    """Refuse a state that is another object's, or that a later devshim wrote."""
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int) or state.get("kind") != kind:
        raise CheckpointError(f"This is not the state of devshim's {kind}. Check that the key is the one saved.")
    if version > newest_version:
        raise CheckpointError(
            f"The state of the {kind} has version {version}, but this devshim reads up to version {newest_version}. "
            "Upgrade devshim."
        )
