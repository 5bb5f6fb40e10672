"""devshim's error and warning types. Each sets `__module__`, so that tracebacks show its public name."""

EXPORT_CURE = (
    "Call weights = devshim.state_dict(model) on all ranks, and export those on rank 0, as in "
    "model.save_pretrained(folder, state_dict=weights)."
)


class DevshimError(Exception):
    """The base of every error that is devshim's own."""

    __module__ = "devshim"


class BackendError(DevshimError, RuntimeError):
    """The backend that was asked for is missing, broken or taken."""

    __module__ = "devshim"


class RankError(DevshimError, RuntimeError):
    """A rank died or exited before its function returned."""

    __module__ = "devshim"


class RankTimeout(DevshimError, TimeoutError):
    """Some ranks waited too long for the others."""

    __module__ = "devshim"


class MismatchError(DevshimError, RuntimeError):
    """The ranks are in different calls, or passed values that do not fit together."""

    __module__ = "devshim"


class CheckpointError(DevshimError, OSError):
    """A checkpoint can't be written, is damaged, or does not fit what it is loaded into."""

    __module__ = "devshim"


class BadIndexError(DevshimError, IndexError):
    """An index or a label is out of range. Raised under `check()`."""

    __module__ = "devshim"


class DevshimWarning(UserWarning):
    """The category of devshim's warnings, for `warnings.filterwarnings`."""

    __module__ = "devshim"
