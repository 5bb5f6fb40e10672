"""The `devshim` logger. It only logs at debug level: what a user must see is a warning or an error."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("devshim")


@contextlib.contextmanager
def log_and_ignore(action: str, *error_types: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but log what was ignored. `action` completes the phrase "Could not ..."."""
    try:
        yield
    except error_types as error:
        logger.debug("Could not %s: %r", action, error)


@contextlib.contextmanager
def keep_root_handlers() -> Iterator[None]:
    """Disarm a library's call of `logging.basicConfig` on import, after which the program's own would do nothing."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
