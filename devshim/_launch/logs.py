"""Brings the ranks' log records to the caller's handlers.

A rank's loggers get the caller's levels. Each one that has handlers in the caller gets a forwarder in their place,
so a file is written by one process only, and `logging.basicConfig` in a rank does nothing if the caller has called it.
"""

import contextlib
import logging
import pickle
import sys
import warnings
from typing import Any, NamedTuple

from .._runtime import current_context
from .._utils.errors import DevshimError
from .._utils.log import log_and_ignore
from .._utils.pickling import dumps
from .failure import Failure
from .requests import RequestClient

_PLAIN_TYPES = (str, int, float, bool, type(None))
_FORWARDED_MARK = "devshim_forwarded"


class _LoggerSettings(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    handler_level: int | None  # The lowest level of its handlers, or None if it has none to forward to.
    has_null_handler: bool
    is_subclass: bool


class LogSettings(NamedTuple):
    """How the caller has set up logging."""

    loggers: dict[str, _LoggerSettings]  # By name, for those that differ from a new logger.
    disabled_up_to: int
    captures_warnings: bool

    @staticmethod
    def capture() -> "LogSettings":
        entries = [logging.root, *logging.root.manager.loggerDict.values()]
        loggers = [entry for entry in entries if isinstance(entry, logging.Logger)]  # The others are placeholders.
        return LogSettings(
            {logger.name: _settings_of(logger) for logger in loggers if _is_set_up(logger)},
            logging.root.manager.disable,
            captures_warnings=getattr(warnings.showwarning, "__module__", None) == "logging",
        )

    def apply(self, client: RequestClient, *, root_only: bool = False) -> None:
        """Set up a worker's loggers. Applying it again changes nothing."""
        logging.disable(self.disabled_up_to)
        logging.captureWarnings(self.captures_warnings)
        for name, settings in self.loggers.items():
            if root_only and name != logging.root.name:
                continue
            # If its library has yet to be imported here, it would find a plain logger in place of its own kind.
            if not settings.is_subclass or name in logging.root.manager.loggerDict:
                _set_up_logger(logging.getLogger(name), settings, client)


def _is_set_up(logger: logging.Logger) -> bool:
    return bool(logger is logging.root or logger.level or logger.handlers or logger.disabled or not logger.propagate)


def _settings_of(logger: logging.Logger) -> _LoggerSettings:
    return _LoggerSettings(
        logger.level,
        logger.propagate,
        logger.disabled,
        handler_level=min((handler.level for handler in _handlers_to_forward_to(logger)), default=None),
        has_null_handler=any(isinstance(handler, logging.NullHandler) for handler in logger.handlers),
        is_subclass=type(logger) not in (logging.Logger, logging.RootLogger),
    )


def _handlers_to_forward_to(logger: logging.Logger) -> list[logging.Handler]:
    """torch sets up its own handlers in every process, and starts costly tracing if it finds others in their place."""
    return [
        handler
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
        and not any(type(part).__module__.startswith("torch.") for part in (handler, handler.formatter))
    ]


def _set_up_logger(logger: logging.Logger, settings: _LoggerSettings, client: RequestClient) -> None:
    if logger.level != settings.level:  # Setting it clears every logger's cache, which adds up.
        logger.setLevel(settings.level)
    logger.propagate = settings.propagate
    logger.disabled = settings.disabled
    if settings.handler_level is not None and not _has_forwarder(logger):
        logger.addHandler(_Forwarder(client, settings.handler_level))
    if settings.has_null_handler and not logger.handlers:
        logger.addHandler(logging.NullHandler())


def _has_forwarder(logger: logging.Logger) -> bool:
    return any(isinstance(handler, _Forwarder) for handler in logger.handlers)


def _describe_handler(handler: logging.Handler) -> str:
    """Return a text that is equal for two processes' handlers of one kind that write to the same place."""
    destination = getattr(handler, "baseFilename", None)
    stream = getattr(handler, "stream", None)
    for name in ("stdout", "stderr"):
        if stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
            destination = name
    return f"{type(handler).__qualname__} to {destination}"


class ForwardedRecord(NamedTuple):
    """A log record on its way to the caller."""

    attributes: dict[str, Any]  # Plain values, and a text for each of the others.
    pickled_attributes: dict[str, bytes]  # What to put in those texts' place, where it can be unpickled.
    failure: Failure | None
    # The loggers whose handlers are to get it, each with those that the rank has too. A module that adds a handler
    # when it is imported does so in both processes, and its lines must not come twice.
    own_handlers_by_logger: dict[str, list[str]]

    def handle(self) -> None:
        """Pass the record to the handlers, in the caller."""
        record = logging.makeLogRecord(self.attributes)
        for name, pickled in self.pickled_attributes.items():
            with log_and_ignore(f"unpickle a log record's attribute {name!r}", Exception):
                setattr(record, name, pickle.loads(pickled))
        if self.failure is not None:
            error = self.failure.to_exception(pickle.loads)
            record.exc_info = (type(error), error, error.__traceback__)
        source = logging.root.manager.loggerDict.get(record.name, logging.root if record.name == "root" else None)
        if isinstance(source, logging.Logger) and not source.filter(record):
            return
        for name, own_handlers in self.own_handlers_by_logger.items():
            for handler in _handlers_to_forward_to(logging.getLogger(name)):
                if record.levelno >= handler.level and _describe_handler(handler) not in own_handlers:
                    handler.handle(record)


class _Forwarder(logging.Handler):
    """The first one that meets a record sends it, for itself and for those further up."""

    def __init__(self, client: RequestClient, level: int) -> None:
        super().__init__(level)
        self._client = client

    def emit(self, record: logging.LogRecord) -> None:
        if vars(record).get(_FORWARDED_MARK):
            return
        try:
            forwarded = self._pack(record)
            vars(record)[_FORWARDED_MARK] = True
            self._client.send(forwarded)
        except Exception:
            self.handleError(record)

    def _pack(self, record: logging.LogRecord) -> ForwardedRecord:
        attributes = vars(record) | {"args": None, "exc_info": None}
        rank = _current_rank()
        attributes.setdefault("rank", rank)
        if record.args or not isinstance(record.msg, dict):  # A JSON formatter wants a dict as it is.
            attributes["msg"] = record.getMessage()
        failure = None
        if record.exc_info and record.exc_info[1] is not None:
            attributes["exc_text"] = logging.Formatter().formatException(record.exc_info)
            failure = Failure.capture(rank, record.exc_info[1], dumps)
        pickled_attributes = {}
        for name, value in attributes.items():
            if type(value) not in _PLAIN_TYPES:
                attributes[name] = str(value)
                with contextlib.suppress(Exception):  # Logging this failure would come back here.
                    pickled_attributes[name] = dumps(value)
        return ForwardedRecord(attributes, pickled_attributes, failure, _find_forwarding_loggers(record))


def _find_forwarding_loggers(record: logging.LogRecord) -> dict[str, list[str]]:
    own_handlers_by_logger = {}
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        if _has_forwarder(logger):
            own_handlers_by_logger[logger.name] = [_describe_handler(handler) for handler in logger.handlers]
        logger = logger.parent if logger.propagate else None
    return own_handlers_by_logger


def _current_rank() -> int:
    """Return this thread's rank, or -1 in a thread that belongs to none of a process's replica threads."""
    try:
        return current_context().outside_solo.rank
    except DevshimError:
        return -1
