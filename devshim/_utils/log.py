"""The `devshim` logger. It only logs at debug level: what a user must see is a warning or an error."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("devshim")


class log_and_ignore:
    """Like `contextlib.suppress`, but log what was ignored. `action` completes the phrase "Could not ...".

    From Python 3.12 on, a generator that did this would leave the error's frames in a reference cycle. Those of a
    failed `Connection.send` hold a view of a BytesIO, and collecting that can crash the interpreter.
    """

    def __init__(self, action: str, *error_types: type[BaseException]) -> None:
        self._action = action
        self._error_types = error_types

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._error_types):
            return False
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Could not %s: %s", self._action, repr(error))  # A handler may keep the record's arguments.
        return True


@contextlib.contextmanager
def keep_root_handlers() -> Iterator[None]:
    """Disarm a library's call of `logging.basicConfig` on import, after which the program's own would do nothing."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
